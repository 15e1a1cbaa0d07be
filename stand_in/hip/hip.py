"""hidet names these types in its annotations."""

hipDeviceProp_t = hipGraphExec_t = hipStream_t = object
