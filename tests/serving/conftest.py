import os

# The datasets library would otherwise report each use, even of a local file, to its makers.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
