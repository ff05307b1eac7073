# For embedding_handler.py: up to 16 requests share a pass, whatever their lengths.
batchSize: 16
tensorferry:
  pad: {input_ids: 0, attention_mask: 0}
