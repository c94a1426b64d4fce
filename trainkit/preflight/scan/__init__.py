"""The data scan's machinery: it reads each split once, and shows it to the checks in `checks/data`."""
