//! The agent's connection to the minion that manages its host: its standard input and output.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, mpsc};

use anyhow::{Context, Result, anyhow};
use brine_runtime::locked::Locked;
use brine_wire::value::{Value, from_value};
use nix::unistd::{dup2_stdin, dup2_stdout};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::protocol::{self, FromAgent, Order, Question, ToAgent};

const DISCONNECTED: &str = "the connection to the managing minion has ended";

type Answer = (Result<Value, String>, Vec<u8>);

pub(crate) struct Manager {
    output: Mutex<File>,
    /// Locked from a question until its answer.
    answers: Mutex<mpsc::Receiver<Answer>>,
}

impl Manager {
    /// Takes over standard input and output, so that no command can inherit them. The orders end
    /// when the connection does.
    pub(crate) fn connect() -> Result<(Arc<Self>, UnboundedReceiver<Order>)> {
        let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let null = File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdin(&null).and_then(|()| dup2_stdout(&null))?;
        let ((order_sender, orders), (answer_sender, answers)) =
            (unbounded_channel(), mpsc::channel());
        std::thread::Builder::new().spawn(move || {
            while let Ok((message, bytes)) = read(&mut input) {
                match message {
                    ToAgent::Order(order) => _ = order_sender.send(order),
                    ToAgent::Answer(answer) => _ = answer_sender.send((answer, bytes)),
                }
            }
        })?;
        Ok((Arc::new(Self { output: output.into(), answers: answers.into() }), orders))
    }

    pub(crate) fn send(&self, message: &FromAgent) -> Result<()> {
        let frame = protocol::encode(message, &[])?;
        self.output.locked().write_all(&frame).context(DISCONNECTED)
    }

    /// Returns the answer and the bytes that came with it. Blocks.
    pub(crate) fn ask<T: DeserializeOwned>(&self, question: Question) -> Result<(T, Vec<u8>)> {
        let answers = self.answers.locked();
        self.send(&FromAgent::Question(question))?;
        let (answer, bytes) = answers.recv().ok().context(DISCONNECTED)?;
        Ok((from_value(answer.map_err(|why| anyhow!(why))?)?, bytes))
    }
}

fn read(input: &mut File) -> Result<(ToAgent, Vec<u8>)> {
    let mut header = [0; 8];
    input.read_exact(&mut header)?;
    let (json_length, bytes_length) = protocol::lengths(header);
    let (mut json, mut bytes) = (vec![0; json_length], vec![0; bytes_length]);
    input.read_exact(&mut json)?;
    input.read_exact(&mut bytes)?;
    Ok((protocol::decode(&json, usize::MAX)?, bytes))
}
