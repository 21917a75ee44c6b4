"""The name of every file in a run directory. docs/training.md describes their contents."""

from dnnpipe.data.discovery import RUN_HISTORY_FILE, RUN_PLOT_FILES

WEIGHTS_FILE = "weights.safetensors"
SETTINGS_FILE = "settings.json"
RECIPE_FILE = "resolved.toml"
SPLIT_FILE = "split.json"
REPORT_FILE = "report.html"
STATE_FILE = "resume.safetensors"
REQUEST_FILE = ".dnnpipe-request.json"
MANIFEST_FILE = ".written-by-dnnpipe-train.json"
TRIALS_DIRECTORY = "trials"
# Image discovery defines these, because it skips the plots of a run that lies inside a dataset.
HISTORY_FILE = RUN_HISTORY_FILE
CURVES_FILE, SWEEP_FILE = RUN_PLOT_FILES

REQUIRED_FILES = (WEIGHTS_FILE, SETTINGS_FILE, RECIPE_FILE, HISTORY_FILE, SPLIT_FILE)
OPTIONAL_FILES = (CURVES_FILE, SWEEP_FILE, REPORT_FILE, STATE_FILE)
RUN_FILES = (*REQUIRED_FILES, *OPTIONAL_FILES)

METADATA_KEY = "dnnpipe"
"""The key of dnnpipe's JSON document in the header of a safetensors file."""
