//! The minion's end of a running agent. The host is not trusted, so its silence, the size of its
//! messages and its useless requests are all limited.

use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use brine_runtime::daemon::blocking;
use brine_runtime::function::Return;
use brine_runtime::process::StderrTail;
use brine_wire::limits::DEPTH;
use brine_wire::minion::jobs::RETURN_BYTES;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::Permits;
use super::session::{Pipe, Pipes, write_steadily};
use crate::resources::agent::protocol::{self, FromAgent, Order, Question, ToAgent};

/// The most values in one message, which is enough for about 40,000 states' results.
const MAX_VALUES: usize = 500_000;

/// The limit on the cost of requests that gain the host nothing, such as repeated ones.
const MAX_WASTE: u32 = 20_000;

/// How much of the host's standard error is read.
const MAX_STDERR_BYTES: u64 = 1 << 20;

const STDERR_GRACE: Duration = Duration::from_millis(250);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Dropping it stops the agent, and the command that it is running.
pub(crate) struct Agent {
    /// `None` only while it is dropped.
    session: Option<(Pipes, Permits)>,
    stderr: Option<JoinHandle<StderrTail>>,
    timeout: Duration,
    waste: u32,
}

pub(crate) enum Reply {
    Question(Question),
    Done(Result<Return, String>),
}

impl Agent {
    pub(super) fn new(pipes: Pipes, stderr: Pipe, permits: Permits, timeout: Duration) -> Self {
        let stderr = tokio::spawn(async move {
            let mut stderr = stderr.take(MAX_STDERR_BYTES);
            let (mut tail, mut block) = (StderrTail::default(), [0; 1024]);
            while let Ok(bytes @ 1..) = stderr.read(&mut block).await {
                tail.push(&block[..bytes]);
            }
            tail
        });
        Self { session: Some((pipes, permits)), stderr: Some(stderr), timeout, waste: 0 }
    }

    /// How often the agent must report while it works.
    pub(super) fn heartbeat(&self) -> Duration {
        self.timeout / 3
    }

    pub(crate) async fn send(&mut self, message: &ToAgent, bytes: &[u8]) -> Result<()> {
        let (frame, limit) = (protocol::encode(message, bytes)?, self.timeout);
        let written = write_steadily(&mut self.pipes().stdin, &frame, limit).await;
        match written {
            Ok(()) => Ok(()),
            Err(error) => Err(self.explain(error).await),
        }
    }

    pub(crate) async fn receive(&mut self) -> Result<Reply> {
        loop {
            let started = Instant::now();
            match self.read_message().await {
                Ok(FromAgent::Alive) => {
                    self.add_waste((started.elapsed() < self.heartbeat() / 2).into())?
                }
                Ok(FromAgent::Question(question)) => return Ok(Reply::Question(question)),
                Ok(FromAgent::Done(outcome)) => {
                    let depth = outcome.as_ref().map_or(0, |it| it.value.depth());
                    ensure!(
                        depth <= DEPTH,
                        "the host's return is nested deeper than {DEPTH} levels"
                    );
                    return Ok(Reply::Done(outcome));
                }
                Err(error) => return Err(self.explain(error).await),
            }
        }
    }

    pub(crate) fn add_waste(&mut self, cost: u32) -> Result<()> {
        self.waste = self.waste.saturating_add(cost);
        ensure!(
            self.waste <= MAX_WASTE,
            "the host keeps sending requests that its run does not need"
        );
        Ok(())
    }

    async fn read_message(&mut self) -> Result<FromAgent> {
        let header = self.read_bytes(8).await?;
        let (length, bytes) = protocol::lengths(header.try_into().expect("it has eight"));
        ensure!(
            length <= RETURN_BYTES && bytes == 0,
            "the host sent more than 64 MiB, or something that is not a message"
        );
        let json = self.read_bytes(length).await?;
        blocking(move || protocol::decode(&json, MAX_VALUES)).await
    }

    /// Memory grows only as the bytes arrive.
    async fn read_bytes(&mut self, length: usize) -> Result<Vec<u8>> {
        let (limit, mut bytes) = (self.timeout, Vec::new());
        let mut stdout = (&mut self.pipes().stdout).take(length as u64);
        while bytes.len() < length {
            bytes.reserve((length - bytes.len()).min(64 << 10));
            let read = timeout(limit, stdout.read_buf(&mut bytes)).await.map_err(|_| {
                let seconds = limit.as_secs_f64();
                anyhow!(
                    "the host was silent for {seconds} s; `timeout` in the roster raises that limit"
                )
            })?;
            ensure!(read.context("cannot read from ssh")? > 0, "the session ended");
        }
        Ok(bytes)
    }

    async fn explain(&mut self, error: Error) -> Error {
        let tail = match self.stderr.take() {
            Some(stderr) => timeout(STDERR_GRACE, stderr).await.ok().and_then(Result::ok),
            None => None,
        };
        anyhow!(tail.unwrap_or_default().append_to(format!("{error:#}")))
    }

    fn pipes(&mut self) -> &mut Pipes {
        &mut self.session.as_mut().expect("it is not being dropped").0
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let Some((mut pipes, permits)) = self.session.take() else { return };
        let stop = protocol::encode(&ToAgent::Order(Order::Stop), &[]).unwrap_or_default();
        tokio::spawn(timeout(STOP_TIMEOUT, async move {
            let _permits = permits;
            let _ = pipes.stdin.write_all(&stop).await;
            let _ = pipes.process.wait().await;
        }));
    }
}
