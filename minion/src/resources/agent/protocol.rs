//! The messages between a minion and its agent, which are of the same release.
//!
//! A frame is two lengths of four bytes, a message in JSON, and any bytes of files.

use anyhow::{Context, Result, ensure};
use brine_runtime::function::Return;
use brine_states::Url;
use brine_wire::Call;
use brine_wire::minion::pillar::Revision;
use brine_wire::minion::resource_states::ResourceName;
use brine_wire::value::{Map, Value, from_value, text, to_value};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The most files in one [`Question::Files`].
pub(crate) const MAX_FILES: usize = 512;

#[derive(Serialize, Deserialize)]
pub(crate) enum ToAgent {
    Order(Order),
    /// The answer to the agent's one open question.
    Answer(Result<Value, String>),
}

/// The agent executes one at a time, and ends each with [`FromAgent::Done`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    /// Returns an [`Identity`] with the hashes of these files of the build.
    Hello {
        files: Vec<String>,
        heartbeat_ms: u64,
    },
    /// With a run, returns the host's grains.
    Start {
        name: ResourceName,
        settings: Map,
        run: Option<RunChoices>,
    },
    Call(Call),
    /// `run` is a compiled run. `queue` is `None` if it takes no lock.
    Apply {
        run: Value,
        secrets: Vec<String>,
        queue: Option<bool>,
    },
    /// Kills the current command, and exits.
    Stop,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RunChoices {
    pub(crate) saltenv: Option<String>,
    pub(crate) pillarenv: Option<String>,
    pub(crate) test: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) version: String,
    /// `None` for a file that is not there.
    pub(crate) hashes: Vec<Option<String>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FromAgent {
    /// Sent at intervals while an order takes long.
    Alive,
    Question(Question),
    Done(Result<Return, String>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    /// Answered with each environment's name and commits.
    Environments,
    /// Answered with a [`FileAnswer`] for each of the first few.
    Files(Vec<Url>),
    /// Answered with the bytes of one piece of a large file.
    Piece {
        url: Url,
        offset: u64,
    },
    /// Answered with the paths that the run may read in an environment.
    List(String),
    Entries(Url),
    /// Answered with a [`PillarAnswer`].
    Pillar {
        environment: Option<String>,
    },
    /// A state's `fire_event`.
    Event {
        name: String,
        result: Value,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FileAnswer {
    Absent,
    /// The file is the next this many bytes of the frame.
    Small(usize),
    Large,
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PillarAnswer {
    pub(crate) values: Map,
    pub(crate) revision: Revision,
    pub(crate) secrets: Vec<String>,
}

pub(crate) fn encode(message: &impl Serialize, bytes: &[u8]) -> Result<Vec<u8>> {
    let json = text::encode(&to_value(message)?);
    let lengths = [u32::try_from(json.len())?, u32::try_from(bytes.len())?].map(u32::to_le_bytes);
    Ok([lengths.as_flattened(), json.as_bytes(), bytes].concat())
}

/// The lengths of a frame's JSON and of its bytes.
pub(crate) fn lengths([a, b, c, d, e, f, g, h]: [u8; 8]) -> (usize, usize) {
    (u32::from_le_bytes([a, b, c, d]) as usize, u32::from_le_bytes([e, f, g, h]) as usize)
}

/// A decoded value takes many times the space of its text, so `max_values` is checked first.
pub(crate) fn decode<T: DeserializeOwned>(json: &[u8], max_values: usize) -> Result<T> {
    let (mut values, mut is_in_text, mut is_escaped) = (0, false, false);
    for &byte in json {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => is_in_text = !is_in_text,
            b',' | b'[' | b'{' if !is_in_text => values += 1,
            _ => {}
        }
    }
    ensure!(values <= max_values, "a message has more than {max_values} values");
    // The parser's own error could quote a value.
    let message = text::decode(json).ok().and_then(|value| from_value(value).ok());
    message.context("a message is malformed")
}
