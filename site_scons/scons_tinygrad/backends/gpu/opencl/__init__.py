"""The OpenCL dialect of the GPU back end. It has its own kernel for products, and shares all the others."""
