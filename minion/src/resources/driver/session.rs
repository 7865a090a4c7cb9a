//! One run of a driver's process, from start to exit.

use std::collections::BTreeMap;
use std::io;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use brine_runtime::process::{Child, Isolation, StderrTail, describe_exit};
use brine_wire::ResourceType;
use brine_wire::minion::jobs::RETURN_BYTES;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep_until, timeout};

use super::settings::DriverSettings;
use super::{Request, RequestQueue, protocol};
use crate::resources::readers::error::quoted;

/// How long an exiting driver has to finish and to drain its pipes.
const EXIT_GRACE: Duration = Duration::from_secs(1);

const BLOCK_BYTES: usize = 64 << 10;

pub(super) struct Session<'a> {
    rtype: &'a ResourceType,
    timeout: Duration,
    child: Child,
    last_number: u64,
    in_flight: BTreeMap<u64, Request>,
    /// When the oldest request in flight became the oldest. Time spent behind other requests does
    /// not count towards the timeout.
    oldest_since: Instant,
    write_buffer: Vec<u8>,
    /// The part of the next answer line received so far.
    read_buffer: Vec<u8>,
}

pub(super) struct SessionEnd {
    pub(super) cause: String,
    pub(super) answered: usize,
    /// Requests that were sent but not answered. The driver may have run them.
    pub(super) unanswered: Vec<Request>,
}

impl<'a> Session<'a> {
    pub(super) fn start(rtype: &'a ResourceType, settings: &DriverSettings) -> io::Result<Self> {
        let mut command = Command::new(&settings.program);
        command.args(&settings.arguments).current_dir(&settings.dir);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(Self {
            rtype,
            timeout: settings.timeout,
            child: Child::spawn(command, Isolation::SupervisedGroup)?,
            last_number: 0,
            in_flight: BTreeMap::new(),
            oldest_since: Instant::now(),
            write_buffer: Vec::new(),
            read_buffer: Vec::new(),
        })
    }

    /// Serves requests until the driver exits or must be killed, then kills its whole process
    /// group.
    pub(super) async fn serve(mut self, first: Request, queue: &mut RequestQueue) -> SessionEnd {
        let mut stdin = self.child.stdin.take().expect("it is piped");
        let mut stdout = self.child.stdout.take().expect("it is piped");
        let mut stderr = self.child.stderr.take().expect("it is piped");
        let (mut block, mut stderr_block) = (vec![0; BLOCK_BYTES], vec![0; BLOCK_BYTES]);
        let (mut has_stdout, mut has_stderr, mut tail) = (true, true, StderrTail::default());
        let mut status: Option<io::Result<ExitStatus>> = None;
        // The first sign that the driver is exiting, and the deadline for it to finish.
        let mut closing: Option<(&str, Instant)> = None;
        self.send(first);

        let failure = loop {
            if status.is_some() && !has_stdout {
                break None;
            }
            let deadline =
                closing.map_or(self.oldest_since + self.timeout, |(_, deadline)| deadline);
            let mut exit_reason = None;
            tokio::select! {
                Some(request) = queue.next(), if closing.is_none() => {
                    self.send(request);
                    std::iter::from_fn(|| queue.next_ready()).for_each(|next| self.send(next));
                }
                written = stdin.write(&self.write_buffer),
                    if closing.is_none() && !self.write_buffer.is_empty() => match written {
                    Ok(bytes) => drop(self.write_buffer.drain(..bytes)),
                    Err(_) => exit_reason = Some("it closed its standard input"),
                },
                read = stdout.read(&mut block), if has_stdout => match read {
                    Ok(bytes @ 1..) => {
                        if let Err(failure) = self.receive(&block[..bytes]) {
                            break Some(failure);
                        }
                    }
                    _ => (has_stdout, exit_reason) = (false, Some("it closed its standard output")),
                },
                read = stderr.read(&mut stderr_block), if has_stderr => match read {
                    Ok(bytes @ 1..) => {
                        let text = String::from_utf8_lossy(&stderr_block[..bytes]);
                        tracing::debug!("the driver of {} says {text:?}", self.rtype);
                        tail.push(&stderr_block[..bytes]);
                    }
                    _ => has_stderr = false,
                },
                exit = self.child.wait(), if status.is_none() => {
                    (status, exit_reason) = (Some(exit), Some("it exited"));
                    self.child.kill();
                }
                () = sleep_until(deadline), if closing.is_some() || !self.in_flight.is_empty() => {
                    break Some(closing.map_or_else(|| self.timeout_message(), |(exit_reason, _)| exit_reason.into()));
                }
            }
            closing = closing
                .or(exit_reason.map(|exit_reason| (exit_reason, Instant::now() + EXIT_GRACE)));
        };

        self.child.kill();
        let drain_stderr = async {
            while let Ok(bytes @ 1..) = stderr.read(&mut stderr_block).await {
                tail.push(&stderr_block[..bytes]);
            }
        };
        let _ = timeout(EXIT_GRACE, drain_stderr).await;
        let cause = failure.or_else(|| status?.ok().map(describe_exit));
        SessionEnd {
            cause: tail.append_to(cause.unwrap_or_else(|| "it exited".into())),
            answered: self.last_number as usize - self.in_flight.len(),
            unanswered: self.in_flight.into_values().collect(),
        }
    }

    fn send(&mut self, request: Request) {
        if self.in_flight.is_empty() {
            self.oldest_since = Instant::now();
        }
        self.last_number += 1;
        let Request { call, state, resource, .. } = &request;
        protocol::write_request(
            &mut self.write_buffer,
            self.last_number,
            (call, state.as_deref()),
            self.rtype,
            resource,
        );
        self.in_flight.insert(self.last_number, request);
    }

    fn receive(&mut self, bytes: &[u8]) -> Result<(), String> {
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            if self.read_buffer.len() + part.len() > RETURN_BYTES {
                return Err("it wrote a line of more than 64 MiB, the limit for a return".into());
            }
            self.read_buffer.extend_from_slice(part);
            if part.ends_with(b"\n") {
                let line = std::mem::take(&mut self.read_buffer);
                self.receive_line(line.trim_ascii())?;
            }
        }
        Ok(())
    }

    fn receive_line(&mut self, line: &[u8]) -> Result<(), String> {
        if line.is_empty() {
            return Ok(());
        }
        let (number, answer) = protocol::parse_answer(line).map_err(|why| {
            format!(
                "it wrote {}, which is not an answer: {why}",
                quoted(&String::from_utf8_lossy(line))
            )
        })?;
        if self.in_flight.keys().next() == Some(&number) {
            self.oldest_since = Instant::now();
        }
        let request = self.in_flight.remove(&number);
        request
            .ok_or_else(|| format!("it answered number {number}, which is not a pending request"))?
            .respond(answer);
        Ok(())
    }

    fn timeout_message(&self) -> String {
        let id = self.in_flight.values().next().map_or("", |request| &request.resource.id);
        format!(
            "it was stopped after {} s with no answer for {}; it must flush each answer, and \
             `driver_timeout` raises that limit",
            self.timeout.as_secs_f64(),
            quoted(id)
        )
    }
}
