"""The tensor files of NumPy, torch and TF Serving."""
