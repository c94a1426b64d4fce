"""The data scan: reads each split once, and passes its batches to the checks in `checks/data`."""
