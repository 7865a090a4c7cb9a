//! One job's workers, and the course of a request: which worker runs it, and how requests nest.

mod host;
mod questions;
mod requests;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use brine_runtime::arguments::ArgumentError;
use brine_runtime::locked::Locked;
use brine_wire::value::{Map, Value, from_value};

pub use self::host::Host;
pub use self::requests::{Grains, Request, Script};
use crate::code::Code;
use crate::error::{Error, Failure};
use crate::function::Kind;
use crate::pool::{Pool, Pooled};
use crate::worker::Patience;

/// The deepest nesting of requests, which ends a recursion through Brine's functions.
const MAX_DEPTH: usize = 200;

/// One job's or one state run's use of Python. Clones share `__context__`, which lasts until the
/// last is dropped.
#[derive(Debug, Clone)]
pub struct Session {
    shared: Arc<Shared>,
    /// The worker whose call to Brine this session serves.
    caller: Option<Arc<Loan>>,
    depth: usize,
}

#[derive(Debug)]
struct Shared {
    pool: Pool,
    code: Code,
    /// The workers that have no request. There are several only after concurrent requests.
    free: Mutex<Vec<Member>>,
    reloads: AtomicU64,
}

/// A worker that belongs to a session.
#[derive(Debug)]
struct Member {
    pooled: Pooled,
    joined: Instant,
    /// The session's number of reloads at the worker's last request.
    reloads: u64,
}

/// A worker that waits for Brine's answer, and can meanwhile serve nested requests.
#[derive(Debug)]
struct Loan {
    state: Mutex<Lent>,
    returned: Condvar,
}

#[derive(Debug)]
enum Lent {
    Free(Box<Member>),
    Busy,
    /// It ended during a nested request.
    Lost(Failure),
    Over,
}

impl Pool {
    /// Starts nothing until it is used.
    pub fn session(&self, code: Code) -> Session {
        let (free, reloads) = Default::default();
        let shared = Arc::new(Shared { pool: self.clone(), code, free, reloads });
        Session { shared, caller: None, depth: 0 }
    }
}

impl Session {
    pub fn code(&self) -> &Code {
        &self.shared.code
    }

    /// How many of Python's calls to Brine are waiting for this session.
    pub fn depth(&self) -> usize {
        self.depth
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.shared.pool
    }

    /// This session if it has that code, or else a new one.
    pub fn with_code(&self, code: Code) -> Self {
        if code.id() == self.code().id() { self.clone() } else { self.separate(code) }
    }

    fn separate(&self, code: Code) -> Self {
        Self { depth: self.depth, ..self.pool().session(code) }
    }

    /// Whether Python might have the function. It blocks only if `is_builtin` is false, and
    /// [`Pool::has_salt`] does.
    pub fn may_provide(&self, kind: Kind, name: &str, is_builtin: bool) -> bool {
        self.code().may_provide(kind, name, is_builtin) || !is_builtin && self.pool().has_salt()
    }

    /// Makes the next request execute the modules again. `__context__` stays, unless Python's
    /// packages have changed, which takes a new worker.
    pub fn reload(&self) {
        self.shared.reloads.fetch_add(1, Ordering::Relaxed);
    }

    /// Runs a request, and returns its reply unless that is a failure.
    fn request(
        &self,
        host: &dyn Host,
        mut request: Map,
        timeout: Option<Duration>,
    ) -> Result<Map, Error> {
        if self.depth >= MAX_DEPTH {
            let message = format!("calls between Python and Brine nest over {MAX_DEPTH} deep");
            return Err(Error::Failed(Failure { message, ..Failure::default() }));
        }
        host.check_cancelled().map_err(Error::Cancelled)?;
        let patience = Patience { check_cancelled: &|| host.check_cancelled(), limit: None };
        let reloads = self.shared.reloads.load(Ordering::Relaxed);
        request.insert("reloads", reloads.into());
        request.insert("is_read_only", host.is_read_only().into());
        let borrowed = self.caller.as_ref().and_then(|loan| Some((loan, loan.borrow()?)));
        let (loan, member) = match borrowed {
            Some((loan, member)) => (Some(loan), member),
            None => (None, self.member(&mut request, reloads, patience)?),
        };
        let limit = timeout.map(|length| (Instant::now(), length));
        let outcome = self.converse(host, member, request, Patience { limit, ..patience });
        let mut reply = match (outcome, loan) {
            (Ok((member, reply)), Some(loan)) => {
                loan.give_back(Lent::Free(Box::new(member)));
                reply
            }
            (Ok((member, reply)), None) => {
                self.shared.free.locked().push(Member { reloads, ..member });
                reply
            }
            (Err(error), loan) => {
                let failure = match &error {
                    Error::Failed(failure) => failure.clone(),
                    other => Failure { message: other.to_string(), ..Failure::default() },
                };
                if let Some(loan) = loan {
                    loan.give_back(Lent::Lost(failure));
                }
                return Err(error);
            }
        };
        match reply.remove("failure") {
            Some(failure) => Err(Error::Failed(from_value(failure).unwrap_or_default())),
            None => Ok(reply),
        }
    }

    /// The session's oldest free worker, which has its `__context__`, or else one of the pool's.
    fn member(&self, request: &mut Map, reloads: u64, patience: Patience) -> Result<Member, Error> {
        loop {
            let mut free = self.shared.free.locked();
            let Some(oldest) = (0..free.len()).min_by_key(|at| free[*at].joined) else { break };
            let mut member = free.swap_remove(oldest);
            drop(free);
            if member.pooled.worker.is_running()
                && (member.reloads == reloads || self.pool().is_current(&member.pooled))
            {
                return Ok(member);
            }
            let _ = member.pooled.worker.end();
        }
        let mut pooled = self.pool().take(patience)?;
        let settings = pooled.worker.begin(self.code().root()).map_err(|error| {
            Error::Unavailable(format!("cannot start /bin/sh, which supervises Python: {error}"))
        })?;
        request.insert("begin", settings);
        Ok(Member { pooled, joined: Instant::now(), reloads })
    }

    /// Sends the request, and answers questions until the reply comes. An error kills the worker.
    fn converse(
        &self,
        host: &dyn Host,
        mut member: Member,
        mut message: Map,
        patience: Patience,
    ) -> Result<(Member, Map), Error> {
        loop {
            message.insert("version", host.data_version().into());
            message.insert("environment", questions::environment(host));
            let received = member.pooled.worker.exchange(Some(&message), patience)?;
            if !received.contains_key("question") {
                return Ok((member, received));
            }
            let state = Mutex::new(Lent::Free(Box::new(member)));
            let loan = Arc::new(Loan { state, returned: Condvar::new() });
            let (shared, depth) = (self.shared.clone(), self.depth + 1);
            let nested = Self { shared, caller: Some(loan.clone()), depth };
            message = match questions::answer(host, &nested, received.into()) {
                Ok(answer) => Map::from_iter([("answer", answer)]),
                Err(error) => Map::from_iter([
                    ("error", Value::from(format!("{error:#}"))),
                    ("is_about_arguments", error.is::<ArgumentError>().into()),
                ]),
            };
            member = loan.reclaim(host)?;
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        for member in self.free.locked().drain(..) {
            self.pool.release(member.pooled);
        }
    }
}

impl Loan {
    fn borrow(&self) -> Option<Member> {
        let mut state = self.state.locked();
        match std::mem::replace(&mut *state, Lent::Busy) {
            Lent::Free(member) => Some(*member),
            other => {
                *state = other;
                None
            }
        }
    }

    fn give_back(&self, outcome: Lent) {
        let mut state = self.state.locked();
        if matches!(*state, Lent::Busy) {
            *state = outcome;
            self.returned.notify_one();
        }
    }

    /// Ends the loan. It waits for a nested request that another thread has left running.
    fn reclaim(&self, host: &dyn Host) -> Result<Member, Error> {
        loop {
            let is_busy = |state: &mut Lent| matches!(state, Lent::Busy);
            let tick = Duration::from_millis(20);
            let waited = self.returned.wait_timeout_while(self.state.locked(), tick, is_busy);
            let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            match (std::mem::replace(&mut *state, Lent::Over), host.check_cancelled()) {
                (Lent::Free(member), _) => return Ok(*member),
                (_, Err(error)) => return Err(Error::Cancelled(error)),
                (Lent::Lost(failure), _) => return Err(Error::Failed(failure)),
                (busy, _) => *state = busy,
            }
        }
    }
}
