//! Why a template cannot be compiled or rendered.

use std::fmt;

use crate::Text;

pub type Result<T = crate::Value> = std::result::Result<T, Error>;

/// Its text quotes no value, since any may be a secret.
#[derive(Debug, Clone)]
pub struct Error(Box<Details>);

#[derive(Debug, Clone)]
struct Details {
    problem: String,
    place: Option<(Text, u32)>,
}

impl Error {
    pub fn new(problem: impl Into<String>) -> Self {
        Self(Box::new(Details { problem: problem.into(), place: None }))
    }

    /// Gives it a place, unless it has one: the innermost counts.
    pub fn at(mut self, file: &Text, line: u32) -> Self {
        self.0.place.get_or_insert_with(|| (file.clone(), line));
        self
    }

    /// The template's name, and the line.
    pub fn place(&self) -> Option<(&str, u32)> {
        self.0.place.as_ref().map(|(file, line)| (&**file, *line))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.problem)
    }
}

impl std::error::Error for Error {}

/// Returns an [`Error`] with a formatted problem.
#[macro_export]
macro_rules! fail {
    ($($problem:tt)*) => { return Err($crate::Error::new(format!($($problem)*))) };
}
