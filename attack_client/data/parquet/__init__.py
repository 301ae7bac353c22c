"""Reads image datasets in Parquet files, as Hugging Face's `datasets` writes them. It imports pyarrow."""
