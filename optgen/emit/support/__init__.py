"""The fixed code around an emitted rule. The runtime imports it, and an export copies the definitions that it uses.

So that copies work, these modules import nothing of optgen, and those for one library define no name twice.
"""
