//! Shares as the files of xGPU's `/proc/xgpu`.

pub mod files;
pub mod tree;
