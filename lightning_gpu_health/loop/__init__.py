"""The adapter for Fabric and plain PyTorch loops."""
