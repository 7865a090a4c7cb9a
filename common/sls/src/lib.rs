//! Renders SLS files from trees of files, and compiles pillar from them.

pub mod address;
pub mod data;
mod filter_by;
pub mod malformed;
pub mod pillar;
mod pipeline;
pub mod references;
pub mod render;
pub mod settings;
pub mod template;
pub mod top;
pub mod top_resources;
pub mod tree;
