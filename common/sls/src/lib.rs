//! Renders SLS files from trees of files, and compiles pillar from them.

pub mod data;
mod filter_by;
pub mod pillar;
pub mod render;
pub mod template;
pub mod top;
pub mod tree;
