//! One life of a driver's process.

use std::collections::BTreeMap;
use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use brine_wire::ResourceType;
use brine_wire::jobs::RETURN_BYTES;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep_until, timeout};

use super::{Queue, Request, protocol};
use crate::sources::process::{Tail, describe, warden};
use crate::sources::{DriverSettings, quoted};

/// How long a driver that has begun to end is given to finish, and its pipes to empty.
const GRACE: Duration = Duration::from_secs(1);

const BLOCK_BYTES: usize = 64 << 10;

pub(super) struct Session<'a> {
    rtype: &'a ResourceType,
    timeout: Duration,
    child: Child,
    group: Pid,
    /// It also keeps the group's id from being given to another.
    _warden: Child,
    last_number: u64,
    unanswered: BTreeMap<u64, Request>,
    /// Since when the oldest of them has been the oldest. Time spent behind others does not count.
    oldest_since: Instant,
    unwritten: Vec<u8>,
    /// What has come of the next answer.
    unread: Vec<u8>,
}

pub(super) struct Ending {
    pub(super) cause: String,
    pub(super) answered: usize,
    /// They may have been run.
    pub(super) unanswered: Vec<Request>,
}

impl<'a> Session<'a> {
    pub(super) fn start(rtype: &'a ResourceType, settings: &DriverSettings) -> io::Result<Self> {
        let child = Command::new(&settings.program)
            .args(&settings.arguments)
            .current_dir(&settings.folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        let leader = child.id().expect("it has not been waited for");
        Ok(Self {
            rtype,
            timeout: settings.timeout,
            _warden: Command::from(warden(leader)).spawn()?,
            child,
            group: Pid::from_raw(leader as i32),
            last_number: 0,
            unanswered: BTreeMap::new(),
            oldest_since: Instant::now(),
            unwritten: Vec::new(),
            unread: Vec::new(),
        })
    }

    /// Runs until the driver ends or must be ended. Nothing of its process group is left.
    pub(super) async fn serve(mut self, first: Request, queue: &mut Queue) -> Ending {
        let mut stdin = self.child.stdin.take().expect("it is piped");
        let mut stdout = self.child.stdout.take().expect("it is piped");
        let mut stderr = self.child.stderr.take().expect("it is piped");
        let (mut block, mut remarks) = (vec![0; BLOCK_BYTES], vec![0; BLOCK_BYTES]);
        let (mut has_stdout, mut has_stderr, mut tail) = (true, true, Tail::default());
        let mut status: Option<io::Result<ExitStatus>> = None;
        // The first sign that it is ending, and until when the others are waited for.
        let mut closing: Option<(&str, Instant)> = None;
        self.send(first);

        let fault = loop {
            if status.is_some() && !has_stdout {
                break None;
            }
            let due = closing.map_or(self.oldest_since + self.timeout, |(_, due)| due);
            let mut sign = None;
            tokio::select! {
                Some(request) = queue.next(), if closing.is_none() => {
                    self.send(request);
                    std::iter::from_fn(|| queue.next_ready()).for_each(|next| self.send(next));
                }
                written = stdin.write(&self.unwritten),
                    if closing.is_none() && !self.unwritten.is_empty() => match written {
                    Ok(bytes) => drop(self.unwritten.drain(..bytes)),
                    Err(_) => sign = Some("it closed its standard input"),
                },
                read = stdout.read(&mut block), if has_stdout => match read {
                    Ok(bytes @ 1..) => {
                        if let Err(fault) = self.receive(&block[..bytes]) {
                            break Some(fault);
                        }
                    }
                    _ => (has_stdout, sign) = (false, Some("it closed its standard output")),
                },
                read = stderr.read(&mut remarks), if has_stderr => match read {
                    Ok(bytes @ 1..) => {
                        let text = String::from_utf8_lossy(&remarks[..bytes]);
                        tracing::debug!("the driver of {} says {text:?}", self.rtype);
                        tail.add(&remarks[..bytes]);
                    }
                    _ => has_stderr = false,
                },
                exit = self.child.wait(), if status.is_none() => {
                    (status, sign) = (Some(exit), Some("it exited"));
                    self.kill();
                }
                () = sleep_until(due), if closing.is_some() || !self.unanswered.is_empty() => {
                    break Some(closing.map_or_else(|| self.lateness(), |(sign, _)| sign.into()));
                }
            }
            closing = closing.or(sign.map(|sign| (sign, Instant::now() + GRACE)));
        };

        self.kill();
        let last_words = async {
            while let Ok(bytes @ 1..) = stderr.read(&mut remarks).await {
                tail.add(&remarks[..bytes]);
            }
        };
        let _ = timeout(GRACE, last_words).await;
        let cause = fault.or_else(|| status?.ok().map(describe));
        Ending {
            cause: tail.after(cause.unwrap_or_else(|| "it exited".into())),
            answered: self.last_number as usize - self.unanswered.len(),
            unanswered: self.unanswered.into_values().collect(),
        }
    }

    fn send(&mut self, request: Request) {
        if self.unanswered.is_empty() {
            self.oldest_since = Instant::now();
        }
        self.last_number += 1;
        let Request { call, resource, .. } = &request;
        protocol::write_request(&mut self.unwritten, self.last_number, call, self.rtype, resource);
        self.unanswered.insert(self.last_number, request);
    }

    fn receive(&mut self, bytes: &[u8]) -> Result<(), String> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if self.unread.len() + piece.len() > RETURN_BYTES {
                return Err("it wrote a line of more than 64 MiB, the limit for a return".into());
            }
            self.unread.extend_from_slice(piece);
            if piece.ends_with(b"\n") {
                let line = std::mem::take(&mut self.unread);
                self.receive_line(line.trim_ascii())?;
            }
        }
        Ok(())
    }

    fn receive_line(&mut self, line: &[u8]) -> Result<(), String> {
        if line.is_empty() {
            return Ok(());
        }
        let (number, answer) = protocol::read_answer(line).map_err(|why| {
            format!(
                "it wrote {}, which is no answer: {why}",
                quoted(&String::from_utf8_lossy(line))
            )
        })?;
        if self.unanswered.keys().next() == Some(&number) {
            self.oldest_since = Instant::now();
        }
        let request = self.unanswered.remove(&number);
        request
            .ok_or_else(|| format!("it answered number {number}, which is no open request"))?
            .answer(answer);
        Ok(())
    }

    fn lateness(&self) -> String {
        let id = self.unanswered.values().next().map_or("", |request| &request.resource.id);
        format!(
            "it was stopped after {} s with no answer for {}; it must flush each answer, and \
             `driver_timeout` raises that limit",
            self.timeout.as_secs_f64(),
            quoted(id)
        )
    }

    fn kill(&self) {
        let _ = killpg(self.group, Signal::SIGKILL);
    }
}
