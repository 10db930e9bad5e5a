"""The names that release 0.1.0 gave its kernels, by which its libraries and programs know them.

Such a name ends in a digest of the flow that this release made of a jaxpr, so the flow is made
again here, only to be hashed. Nothing in this folder may change.
"""
