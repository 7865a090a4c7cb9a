//! Runs a driver: the user's long-lived program that executes functions on the resources of one
//! type.
//!
//! Jobs share a fixed number of request slots. One supervisor task passes their requests to a
//! `session` with the program, and starts a new session when that ends.

mod protocol;
mod session;
pub(crate) mod settings;

use std::sync::{Arc, Weak};

use brine_runtime::daemon::WarnOnce;
use brine_runtime::function::Return;
use brine_transport::Backoff;
use brine_wire::{Call, ResourceType};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, sleep_until};

use self::protocol::Answer;
pub(crate) use self::protocol::StateRequest;
use self::session::{Session, SessionEnd};
use super::resource::{Resource, ReturnSender, Unsupported};
use settings::DriverSettings;

/// After this many consecutive driver failures, the jobs affected by the last one are aborted.
/// Otherwise a driver that always hangs would block a large job for days.
const MAX_CONSECUTIVE_FAILURES: u32 = 3;

pub(crate) struct Driver {
    rtype: ResourceType,
    pub(crate) settings: DriverSettings,
    /// Each request holds a slot until its answer is forwarded, which bounds both channels.
    slots: Arc<Semaphore>,
    requests: mpsc::UnboundedSender<Request>,
}

impl Driver {
    pub(super) fn new(rtype: ResourceType, settings: DriverSettings) -> Self {
        let (requests, queue) = mpsc::unbounded_channel();
        let driver = Self {
            rtype: rtype.clone(),
            settings: settings.clone(),
            slots: Arc::new(Semaphore::new(settings.concurrency.get().into())),
            requests,
        };
        tokio::spawn(supervise(
            rtype,
            settings,
            RequestQueue { requests: queue, aborted_jobs: Vec::new() },
        ));
        driver
    }

    pub(crate) fn may_have(&self, function: &str) -> bool {
        self.settings.functions.as_ref().is_none_or(|names| names.iter().any(|it| it == function))
    }

    /// Sends one request, which with `state` is for the state that `call` names. `None` if the
    /// driver answers that it is unsupported.
    pub(crate) async fn request(
        &self,
        call: Call,
        state: Option<StateRequest>,
        resource: Resource,
    ) -> Option<Return> {
        let (reply, mut replies) = mpsc::unbounded_channel();
        let slot = self.slots.clone().acquire_owned().await.expect("it is never closed");
        let (call, state) = (Arc::new(call), state.map(Box::new));
        let _ = self.requests.send(Request { call, state, resource, slot, reply });
        match replies.recv().await?.1 {
            Answer::Returned(outcome) => Some(outcome),
            Answer::Unsupported => None,
        }
    }

    pub(super) async fn run(
        &self,
        call: Arc<Call>,
        resources: Vec<Resource>,
        returns: ReturnSender,
    ) -> Result<(), Unsupported> {
        if !self.may_have(&call.function) {
            return Err(Unsupported);
        }
        let (reply, mut replies) = mpsc::unbounded_channel();
        let sending = async {
            let reply = reply;
            for resource in resources {
                let slot = self.slots.clone().acquire_owned().await.expect("it is never closed");
                let (call, reply) = (call.clone(), reply.clone());
                let _ = self.requests.send(Request { call, state: None, resource, slot, reply });
            }
        };
        let mut unsupported = Vec::new();
        let forwarding = async {
            while let Some((index, answer, _slot)) = replies.recv().await {
                match answer {
                    Answer::Returned(outcome) => drop(returns.send((index, outcome)).await),
                    Answer::Unsupported => unsupported.push(index),
                }
            }
        };
        tokio::join!(sending, forwarding);

        if !unsupported.is_empty() && self.settings.functions.is_none() {
            return Err(Unsupported);
        }
        let refusal = format!("'{}' is not available for this {}.", call.function, self.rtype);
        for index in unsupported {
            let _ = returns.send((index, Return::failure(refusal.clone()))).await;
        }
        Ok(())
    }
}

struct Request {
    call: Arc<Call>,
    state: Option<Box<StateRequest>>,
    resource: Resource,
    slot: OwnedSemaphorePermit,
    reply: mpsc::UnboundedSender<(u32, Answer, OwnedSemaphorePermit)>,
}

impl Request {
    fn respond(self, answer: Answer) {
        let _ = self.reply.send((self.resource.index, answer, self.slot));
    }

    fn fail(self, why: &str) {
        self.respond(Answer::Returned(Return::failure(format!("ERROR: {why}"))));
    }
}

/// The requests that have not been sent to the driver yet.
struct RequestQueue {
    requests: mpsc::UnboundedReceiver<Request>,
    /// Jobs whose remaining requests fail without being sent, each with the reason.
    aborted_jobs: Vec<(Weak<Call>, String)>,
}

impl RequestQueue {
    /// Waits for the next request to send. Cancel-safe.
    async fn next(&mut self) -> Option<Request> {
        loop {
            let request = self.requests.recv().await?;
            if let Some(request) = self.admit(request) {
                return Some(request);
            }
        }
    }

    fn next_ready(&mut self) -> Option<Request> {
        loop {
            let request = self.requests.try_recv().ok()?;
            if let Some(request) = self.admit(request) {
                return Some(request);
            }
        }
    }

    fn admit(&self, request: Request) -> Option<Request> {
        if let Some(why) = self.abort_reason(&request.call) {
            request.fail(why);
            return None;
        }
        (!request.reply.is_closed()).then_some(request)
    }

    fn abort_job(&mut self, call: &Arc<Call>, why: &str) {
        if self.abort_reason(call).is_none() {
            self.aborted_jobs.retain(|(job, _)| job.strong_count() > 0);
            self.aborted_jobs.push((Arc::downgrade(call), why.to_owned()));
        }
    }

    fn abort_reason(&self, call: &Arc<Call>) -> Option<&str> {
        let found = self.aborted_jobs.iter().find(|(job, _)| job.as_ptr() == Arc::as_ptr(call));
        found.map(|(_, why)| why.as_str())
    }
}

async fn supervise(rtype: ResourceType, settings: DriverSettings, mut queue: RequestQueue) {
    let name = format!("the driver of {rtype}, {},", settings.program);
    let (mut failures, mut backoff) = (0, Backoff::default());
    let (mut paused_until, mut warn_once) = (Instant::now(), WarnOnce::default());
    while let Some(request) = queue.next().await {
        sleep_until(paused_until).await;
        let Some(request) = queue.admit(request) else { continue };
        let session = match Session::start(&rtype, &settings) {
            Ok(session) => session,
            Err(error) => {
                let why = format!("{name} cannot be started: {error}");
                queue.abort_job(&request.call, &why);
                request.fail(&why);
                warn_once.warn(why);
                continue;
            }
        };
        let SessionEnd { cause, answered, unanswered } = session.serve(request, &mut queue).await;
        if answered >= unanswered.len() {
            (failures, backoff) = (0, Backoff::default());
            warn_once.clear();
        }
        warn_once.warn(format!("{name} has ended: {cause}"));
        failures += u32::from(!unanswered.is_empty());
        if failures > 1 {
            paused_until = Instant::now() + backoff.next_wait();
        }
        for request in unanswered {
            if failures >= MAX_CONSECUTIVE_FAILURES {
                let why = format!("not run, because {name} keeps failing: {cause}");
                queue.abort_job(&request.call, &why);
            }
            request.fail(&format!("{name} failed before it answered: {cause}"));
        }
    }
}
