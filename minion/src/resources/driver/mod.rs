//! A driver: the user's long-lived program that runs functions on the resources of one type.
//!
//! Jobs take turns for a fixed number of slots. One task, the keeper, gives their requests to a
//! `session` with the program, and starts another when that has ended.

mod protocol;
mod session;

use std::sync::{Arc, Weak};

use brine_common::service::Complaint;
use brine_common::transport::Backoff;
use brine_wire::{Call, ResourceType};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, sleep_until};

use self::protocol::Answer;
use self::session::{Ending, Session};
use super::{Answers, Lacking, Resource};
use crate::functions::Return;
use crate::sources::DriverSettings;

/// After this many failures in a row, the jobs that met the last are given up. Otherwise a driver
/// that always hangs would hold a large job for days.
const ATTEMPTS: u32 = 3;

pub(super) struct Driver {
    rtype: ResourceType,
    functions: Option<Vec<String>>,
    /// Each request holds one until its answer is passed on, which bounds both channels.
    slots: Arc<Semaphore>,
    requests: mpsc::UnboundedSender<Request>,
}

impl Driver {
    pub(super) fn new(rtype: ResourceType, settings: DriverSettings) -> Self {
        let (requests, queue) = mpsc::unbounded_channel();
        let driver = Self {
            rtype: rtype.clone(),
            functions: settings.functions.clone(),
            slots: Arc::new(Semaphore::new(settings.concurrency.get().into())),
            requests,
        };
        tokio::spawn(keep(rtype, settings, Queue { requests: queue, given_up: Vec::new() }));
        driver
    }

    pub(super) async fn run(
        &self,
        call: Arc<Call>,
        resources: Vec<Resource>,
        answers: Answers,
    ) -> Result<(), Lacking> {
        if self.functions.as_ref().is_some_and(|names| !names.contains(&call.function)) {
            return Err(Lacking);
        }
        let (reply, mut replies) = mpsc::unbounded_channel();
        let asking = async {
            let reply = reply;
            for resource in resources {
                let slot = self.slots.clone().acquire_owned().await.expect("it is never closed");
                let (call, reply) = (call.clone(), reply.clone());
                let _ = self.requests.send(Request { call, resource, slot, reply });
            }
        };
        let mut unsupported = Vec::new();
        let passing = async {
            while let Some((index, answer, _slot)) = replies.recv().await {
                match answer {
                    Answer::Returned(outcome) => drop(answers.send((index, outcome)).await),
                    Answer::Unsupported => unsupported.push(index),
                }
            }
        };
        tokio::join!(asking, passing);

        if !unsupported.is_empty() && self.functions.is_none() {
            return Err(Lacking);
        }
        let refusal = format!("'{}' is not available for this {}.", call.function, self.rtype);
        for index in unsupported {
            let _ = answers.send((index, Return::failure(refusal.clone()))).await;
        }
        Ok(())
    }
}

struct Request {
    call: Arc<Call>,
    resource: Resource,
    slot: OwnedSemaphorePermit,
    reply: mpsc::UnboundedSender<(u32, Answer, OwnedSemaphorePermit)>,
}

impl Request {
    fn answer(self, answer: Answer) {
        let _ = self.reply.send((self.resource.index, answer, self.slot));
    }

    fn fail(self, why: &str) {
        self.answer(Answer::Returned(Return::failure(format!("ERROR: {why}"))));
    }
}

/// The requests that have not been sent.
struct Queue {
    requests: mpsc::UnboundedReceiver<Request>,
    /// Jobs whose requests fail unsent, and why.
    given_up: Vec<(Weak<Call>, String)>,
}

impl Queue {
    /// The next that is to be sent. Dropping the future loses none.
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
        if let Some(why) = self.verdict(&request.call) {
            request.fail(why);
            return None;
        }
        (!request.reply.is_closed()).then_some(request)
    }

    fn give_up(&mut self, call: &Arc<Call>, why: &str) {
        if self.verdict(call).is_none() {
            self.given_up.retain(|(job, _)| job.strong_count() > 0);
            self.given_up.push((Arc::downgrade(call), why.to_owned()));
        }
    }

    fn verdict(&self, call: &Arc<Call>) -> Option<&str> {
        let found = self.given_up.iter().find(|(job, _)| job.as_ptr() == Arc::as_ptr(call));
        found.map(|(_, why)| why.as_str())
    }
}

async fn keep(rtype: ResourceType, settings: DriverSettings, mut queue: Queue) {
    let name = format!("the driver of {rtype}, {},", settings.program);
    let (mut failures, mut backoff) = (0, Backoff::default());
    let (mut paused_until, mut complaint) = (Instant::now(), Complaint::default());
    while let Some(request) = queue.next().await {
        sleep_until(paused_until).await;
        let Some(request) = queue.admit(request) else { continue };
        let session = match Session::start(&rtype, &settings) {
            Ok(session) => session,
            Err(error) => {
                let why = format!("{name} cannot be started: {error}");
                queue.give_up(&request.call, &why);
                request.fail(&why);
                complaint.warn(why);
                continue;
            }
        };
        let Ending { cause, answered, unanswered } = session.serve(request, &mut queue).await;
        if answered >= unanswered.len() {
            (failures, backoff) = (0, Backoff::default());
            complaint.clear();
        }
        complaint.warn(format!("{name} has ended: {cause}"));
        failures += u32::from(!unanswered.is_empty());
        if failures > 1 {
            paused_until = Instant::now() + backoff.next_wait();
        }
        for request in unanswered {
            if failures >= ATTEMPTS {
                let why = format!("not run, because {name} keeps failing: {cause}");
                queue.give_up(&request.call, &why);
            }
            request.fail(&format!("{name} failed before it answered: {cause}"));
        }
    }
}
