//! Reads salt-api's lowstates: maps that each describe one call, and perhaps its credentials.

use std::time::Duration;

use axum::body::Bytes;
use axum::http::HeaderMap;
use brine_matchers::TargetKind;
use brine_runtime::arguments::{self, compound};
use brine_runtime::config::{OneOrMany, Seconds};
use brine_runtime::yaml;
use brine_wire::minion::jobs::JobMeta;
use brine_wire::value::{Map, Value, to_value};
use brine_wire::{Argument, Call};
use serde::de::DeserializeOwned;

use crate::api::SignIn;
use crate::api::request::Request;
use crate::http::body::Format;
use crate::http::error::HttpError;
use crate::http::settings::{ApiSettings, ClientKind};
use crate::jobs::{JobOptions, JobRequest, Ticket};
use brine_orchestration::salt_arguments::{call, target_spec};

const MAX_LOWSTATES: usize = 1000;

const DEFAULT_TIMEOUT: Seconds = Seconds::new(5);

/// Fields of a job that Brine cannot honour, and that it would be wrong to ignore.
const UNSUPPORTED: [(&str, &str); 3] = [
    ("ret", "Brine has no returners"),
    ("jid", "the master chooses a job's id"),
    ("module_executors", "Brine has no executors"),
];

pub(super) struct Lowstate {
    fields: Map,
    /// A form has only text, so its arguments are read as those of a command line are.
    is_form: bool,
}

/// A lowstate's call.
pub(super) enum Action {
    Job { request: Request, client: ClientKind, full_return: bool },
    Runner { call: Call, full_return: bool },
    RunnerAsync(Call),
    Wheel { call: Call, is_async: bool },
}

impl Lowstate {
    /// Reads a body that has one lowstate, or a list of them.
    pub(super) async fn read_all(headers: &HeaderMap, body: Bytes) -> Result<Vec<Self>, HttpError> {
        let format = Format::of(headers)?;
        // `curl -d` labels every body as a form.
        if format == Format::Form && matches!(body.first(), Some(b'[' | b'{')) {
            return Err(HttpError::usage("a JSON body needs Content-Type: application/json"));
        }
        let members = match format.parse(body).await? {
            Value::Array(members) => members,
            one => vec![one],
        };
        if members.len() > MAX_LOWSTATES {
            return Err(HttpError::usage(format!("a request has at most {MAX_LOWSTATES} calls")));
        }
        let read = |member: Value| match member {
            Value::Object(fields) => Ok(Self { fields, is_form: format == Format::Form }),
            _ => Err(HttpError::usage("the body must be a map, or a list of maps")),
        };
        members.into_iter().map(read).collect()
    }

    /// The call that a route stands for. `fields` is a map.
    pub(super) fn of(mut fields: Value) -> Self {
        Self {
            fields: fields.as_object_mut().map(std::mem::take).unwrap_or_default(),
            is_form: false,
        }
    }

    pub(super) fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.fields.insert(name, value.into());
    }

    /// Removes a field. Null and empty text count as absent, and text may stand for a number or a
    /// boolean. The error does not quote the value, which may be a password.
    pub(super) fn take<T: DeserializeOwned>(
        &mut self,
        name: &str,
        expected: &str,
    ) -> Result<Option<T>, HttpError> {
        let Some(value) = self.fields.remove(name).filter(|it| !it.is_null() && *it != "") else {
            return Ok(None);
        };
        let from_text =
            || yaml::convert(&word(value.as_str().filter(|it| it.len() < 32)?).value).ok();
        let read = yaml::convert(&value).ok().or_else(from_text);
        read.map(Some).ok_or_else(|| HttpError::usage(format!("`{name}` must be {expected}")))
    }

    /// `None` unless it has `eauth`.
    pub(super) fn take_credentials(&mut self) -> Result<Option<SignIn>, HttpError> {
        let username = self.take("username", "text")?.unwrap_or_default();
        let password = self.take("password", "text")?.unwrap_or_default();
        let token_expire = self.take("token_expire", "a number of seconds")?;
        let eauth = self.take("eauth", "text")?;
        Ok(eauth.map(|eauth| SignIn { eauth, username, password, token_expire }))
    }

    pub(super) fn into_action(mut self, settings: &ApiSettings) -> Result<Action, HttpError> {
        self.take_credentials()?;
        self.fields.remove("token");
        let expected = "local, local_async, local_batch, local_subset, runner, runner_async, wheel \
                        or wheel_async";
        let client = match self.take("client", expected)? {
            None | Some(ClientKind::Ssh) => {
                return Err(HttpError::usage(format!("`client` must be {expected}")));
            }
            Some(client) if !settings.clients.contains(&client) => {
                let name = to_value(client).unwrap_or_default();
                let why = format!("the client {name} is disabled; add it to netapi_enable_clients");
                return Err(HttpError::usage(why));
            }
            Some(client) => client,
        };
        let full_return = self.take("full_return", "true or false")?.unwrap_or(false);
        Ok(match client {
            ClientKind::Runner => Action::Runner { call: self.master_call()?, full_return },
            ClientKind::RunnerAsync => Action::RunnerAsync(self.master_call()?),
            ClientKind::Wheel | ClientKind::WheelAsync => {
                Action::Wheel { call: self.master_call()?, is_async: client != ClientKind::Wheel }
            }
            _ => Action::Job { request: self.job(client)?, client, full_return },
        })
    }

    /// The call of a runner or wheel function. Every other field is one of its keywords.
    fn master_call(&mut self) -> Result<Call, HttpError> {
        let function = self.take("fun", "a function's name")?.ok_or_else(|| missing("fun"))?;
        // This is how long Salt's client waits, and a client of Brine waits as long as it likes.
        self.fields.remove("timeout");
        let (mut arg, mut kwarg) = self.take_arguments()?;
        for (name, value) in std::mem::take(&mut self.fields) {
            match value.as_str() {
                Some(text) if self.is_form => arg.push(format!("{}={text}", name.as_str()).into()),
                _ => drop(kwarg.insert(name, value)),
            }
        }
        Ok(read_call(function, arg, kwarg, true))
    }

    fn job(&mut self, client: ClientKind) -> Result<Request, HttpError> {
        for (name, why) in UNSUPPORTED {
            if self.fields.get(name).is_some_and(brine_runtime::python::is_true) {
                return Err(HttpError::usage(format!("`{name}` is not supported: {why}")));
            }
        }
        let kinds = "glob, pcre, list, grain, grain_pcre, pillar, pillar_pcre, ipcidr, nodegroup, \
                     compound or query";
        // pepper still sends the name that Salt had before 2017.7.
        let kind: Option<TargetKind> =
            self.take("tgt_type", kinds)?.or(self.take("expr_form", kinds)?);
        let kind = kind.unwrap_or_default();
        let targets: OneOrMany<String> =
            self.take("tgt", "text, or a list of ids")?.ok_or_else(|| missing("tgt"))?;
        let mut spec =
            target_spec(&targets.0, kind).map_err(|why| HttpError::usage(why.to_string()))?;
        spec.delimiter = self.take("delimiter", "text")?;

        let batch = self.take::<String>("batch", "a number or a percentage")?;
        let batch = batch.or((client == ClientKind::LocalBatch).then(|| "10%".into()));
        let batch = batch.map(|size| size.parse()).transpose();
        let batch = batch.map_err(|why: &str| HttpError::usage(format!("batch: {why}")))?;
        let subset = self.take("subset", "a number")?.or(self.take("sub", "a number")?);
        let subset = subset.or((client == ClientKind::LocalSubset).then_some(3));
        let timeout: Option<Seconds> = self.take("timeout", "a number of seconds above 0")?;
        let batch_wait: Option<u32> = self.take("batch_wait", "a whole number of seconds")?;
        let options = JobOptions {
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT).0,
            queue: None,
            batch_wait: Duration::from_secs(batch_wait.unwrap_or(0).into()),
            failhard: self.take("failhard", "true or false")?.unwrap_or(false),
        };
        // The master fills in the user.
        let (tgt, user) = (spec.text.clone(), String::new());
        let meta = JobMeta { tgt, tgt_type: kind.to_string(), user, dedup: None };
        let request =
            JobRequest { call: self.job_call()?, meta, options, batch, subset, idempotency: None };
        let ticket = (client != ClientKind::LocalAsync).then(|| Ticket(brine_wire::random()));
        Ok(Request::Job { spec, request: request.into(), ticket })
    }

    /// With a list of functions, `arg` has a list of arguments for each.
    fn job_call(&mut self) -> Result<Call, HttpError> {
        let is_compound = self.fields.get("fun").is_some_and(Value::is_array);
        let OneOrMany::<String>(functions) = self
            .take("fun", "a function's name, or a list of them")?
            .ok_or_else(|| missing("fun"))?;
        let (mut arg, kwarg) = self.take_arguments()?;
        if !is_compound {
            return Ok(read_call(functions.concat(), arg, kwarg, self.is_form));
        }
        if arg.is_empty() {
            arg.resize(functions.len(), Value::Array(Vec::new()));
        }
        let mismatch = || HttpError::usage("each function in `fun` needs its own list in `arg`");
        if functions.len() != arg.len() || !kwarg.is_empty() {
            return Err(mismatch());
        }
        let calls = functions.into_iter().zip(arg).map(|(function, arg)| match arg {
            Value::Array(arg) => Ok(read_call(function, arg, Map::new(), false)),
            _ => Err(mismatch()),
        });
        match &calls.collect::<Result<Vec<_>, _>>()?[..] {
            [] => Err(missing("fun")),
            [one] => Ok(one.clone()),
            several => Ok(compound::join(several)),
        }
    }

    fn take_arguments(&mut self) -> Result<(Vec<Value>, Map), HttpError> {
        let arg = match self.fields.remove("arg").unwrap_or_default() {
            Value::Null => Vec::new(),
            Value::Array(arg) => arg,
            one => vec![one],
        };
        let kwarg = match self.fields.remove("kwarg").unwrap_or_default() {
            Value::String(text) if self.is_form => word(&text).value,
            other => other,
        };
        match kwarg {
            Value::Null => Ok((arg, Map::new())),
            Value::Object(kwarg) => Ok((arg, kwarg)),
            _ => Err(HttpError::usage("`kwarg` must be a map")),
        }
    }
}

/// `reads_words` reads positional text as YAML, as a command line does.
fn read_call(function: String, arg: Vec<Value>, kwarg: Map, reads_words: bool) -> Call {
    let mut call = call(function, arg, Some(kwarg));
    for argument in call.args.iter_mut().filter(|_| reads_words) {
        if let Some(read) = argument.value.as_str().map(word) {
            *argument = read;
        }
    }
    call
}

fn word(text: &str) -> Argument {
    arguments::parse("", &[text.to_owned()]).args.pop().unwrap_or_else(|| Value::from(text).into())
}

fn missing(name: &str) -> HttpError {
    HttpError::usage(format!("`{name}` is missing"))
}
