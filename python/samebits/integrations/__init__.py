"""samebits behind other libraries' interfaces: `transformers`, `flash_attn` and `flash_mla`."""
