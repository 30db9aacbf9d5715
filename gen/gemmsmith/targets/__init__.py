"""Where kernels run: facts about a device, and its clock."""
