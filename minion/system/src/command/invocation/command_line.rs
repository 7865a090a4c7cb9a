//! The `cmd` argument: a command line, or a program with its arguments.

use std::fmt;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

#[derive(Default)]
pub(super) struct CommandLine {
    /// The command line, or the program if there are `arguments`.
    pub(super) text: String,
    /// If set, no shell is used.
    pub(super) arguments: Option<Vec<String>>,
}

impl CommandLine {
    pub(super) fn program(text: String, arguments: Vec<String>) -> Self {
        Self { text, arguments: Some(arguments) }
    }
}

impl From<String> for CommandLine {
    fn from(text: String) -> Self {
        Self { text, arguments: None }
    }
}

impl fmt::Display for CommandLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl<'de> Deserialize<'de> for CommandLine {
    /// Asks for text, so that `[ -f x ]` stays as it was typed although it is a list in YAML.
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_str(LineOrList)
    }
}

struct LineOrList;

impl<'de> Visitor<'de> for LineOrList {
    type Value = CommandLine;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a command, or a list of a program and its arguments")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<CommandLine, E> {
        Ok(text.to_owned().into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut members: A) -> Result<CommandLine, A::Error> {
        let program =
            members.next_element()?.ok_or_else(|| A::Error::custom("the list is empty"))?;
        let mut arguments = Vec::new();
        while let Some(argument) = members.next_element()? {
            arguments.push(argument);
        }
        Ok(CommandLine::program(program, arguments))
    }
}
