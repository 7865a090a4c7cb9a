//! The errors that keep a run from starting.

use anyhow::Result;

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("the top file cannot be used: {0:#}")]
    TopFile(anyhow::Error),
    /// Every error that keeps the state tree from compiling.
    #[error("{}", .0.join("\n"))]
    Compile(Vec<String>),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl StateError {
    /// One message for each error.
    pub fn into_messages(self) -> Vec<String> {
        match self {
            Self::Compile(messages) => messages,
            error => vec![format!("{error:#}")],
        }
    }
}

/// Collects the messages of a [`StateError::Compile`].
#[derive(Default)]
pub(crate) struct CompileErrors(pub(crate) Vec<String>);

impl CompileErrors {
    pub(crate) fn record<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.0.push(format!("{error:#}"))).ok()
    }

    pub(crate) fn into_result<T>(self, value: T) -> Result<T, StateError> {
        if self.0.is_empty() { Ok(value) } else { Err(StateError::Compile(self.0)) }
    }
}
