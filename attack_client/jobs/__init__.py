"""Jobs: resumable work on one model, such as an attack or a measurement, with one result for each image."""
