# For embedding_handler.py: batch up to 16 requests, padding their tokens to the same length.
batchSize: 16
tensorferry:
  pad: {input_ids: 0, attention_mask: 0}
