//! The error type for compiling and rendering templates.

use std::fmt;

use crate::Text;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// A template error. The message never quotes a value, since any value may be a secret.
#[derive(Debug, Clone)]
pub struct Error(Box<Details>);

#[derive(Debug, Clone)]
struct Details {
    problem: String,
    location: Option<(Text, u32)>,
}

impl Error {
    pub fn new(problem: impl Into<String>) -> Self {
        Self(Box::new(Details { problem: problem.into(), location: None }))
    }

    /// Sets the location unless it is already set, so that the innermost location wins.
    pub fn at(mut self, file: &Text, line: u32) -> Self {
        self.0.location.get_or_insert_with(|| (file.clone(), line));
        self
    }

    /// The template's name and the line number.
    pub fn location(&self) -> Option<(&str, u32)> {
        self.0.location.as_ref().map(|(file, line)| (&**file, *line))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.problem)
    }
}

impl std::error::Error for Error {}

/// Returns early with an [`Error`] that has a formatted message.
#[macro_export]
macro_rules! fail {
    ($($problem:tt)*) => { return Err($crate::Error::new(format!($($problem)*))) };
}
