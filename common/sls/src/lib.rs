//! Renders SLS files from trees of files, and compiles pillar from them.

pub mod data;
pub mod pillar;
pub mod render;
pub mod template;
pub mod tree;
