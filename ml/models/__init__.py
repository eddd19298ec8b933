"""The torch models: a folder for each, beside the encoder, the features and the trend that they share."""
