# For reranking_handler.py: up to 8 requests share a pass, whatever their lengths.
batchSize: 8
tensorferry:
  # Leave out token_type_ids for a model that has none, such as one built on RoBERTa.
  pad: {input_ids: 0, attention_mask: 0, token_type_ids: 0}
