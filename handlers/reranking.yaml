# For reranking_handler.py: batch up to 8 requests, padding their tokens to the same length.
batchSize: 8
tensorferry:
  pad: {input_ids: 0, attention_mask: 0, token_type_ids: 0}
