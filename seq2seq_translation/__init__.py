"""An English→Hinglish LSTM, batched with `pad_sequence`."""
