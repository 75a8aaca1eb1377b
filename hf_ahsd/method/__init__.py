"""The method's parts: drafting, the gate and its controller, verification, and buckets."""
