//! The error of an orchestration that cannot start.

/// Every reason why a request does not compile.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct CompileError(pub Vec<String>);
