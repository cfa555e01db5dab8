"""The live chart. The page has every recorded number and draws them itself, so hover and zoom never wait for Python."""
