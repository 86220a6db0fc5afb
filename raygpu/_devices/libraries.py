"""The Python packages other than torch that compute on GPUs."""

GPU_LIBRARIES = (
    "cupy jax tensorflow numba pycuda cudf cuml xgboost lightgbm catboost onnxruntime paddle warp taichi faiss"
).split()
