//! The `http` states, which send a request and check its answer.

use anyhow::{Result, ensure};
use brine_matchers::python_regex::Regex;
use brine_runtime::config::OneOrMany;
use brine_runtime::url::redact;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::http::{Request, check_url};
use brine_wire::value::Value;
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Query, WaitForSuccessfulQuery);

#[derive(Deserialize)]
struct Query {
    name: String,
    #[serde(rename = "match")]
    text: Option<String>,
    #[serde(default)]
    match_type: Comparison,
    #[serde(default)]
    status: OneOrMany<String>,
    #[serde(default)]
    status_type: Comparison,
    wait_for: Option<f64>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Comparison {
    #[default]
    String,
    Pcre,
    List,
}

impl State<BlockingContext> for Query {
    const NAME: &str = "http.query";
    const HELP: &str = "Sends a request to the URL `name`, and checks that the answer has the text \
        `match` and the `status`. Other arguments are those of the function http.query.";
    const EXTRA: ExtraArguments = ExtraArguments::PassedExcept(&["cookies", "headers_out"]);

    fn check(&self) -> Result<()> {
        check_url(&self.name)?;
        ensure!(
            self.text.is_some() || !self.status.0.is_empty(),
            "`match` or `status` is required"
        );
        ensure!(self.match_type != Comparison::List, "`match_type` must be string or pcre");
        // This compiles the regexes.
        self.mismatches(&Value::Null).map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        self.run(context, self.wait_for.unwrap_or(0.0), &|result| result.get("error").is_none())
    }
}

impl Query {
    fn run(
        &self,
        context: &Context<'_>,
        seconds: f64,
        is_done: &dyn Fn(&Value) -> bool,
    ) -> Result<Outcome> {
        let given = context.extra.iter().map(|(name, value)| (name.clone(), value.clone().into()));
        let (mut request, ignored) = Request::bind(Self::NAME, given.collect())?;
        (request.status, request.text, request.test) = (true, true, context.test);
        let result = match seconds == 0.0 {
            true => request.send(context.host, &self.name)?,
            false => request.repeat(context.host, &self.name, seconds, is_done)?,
        };
        let (url, mut mismatches) = (redact(&self.name), self.mismatches(&result)?);
        let mut outcome = if context.test && request.test_url.is_none() {
            Outcome::would_change(format!("A request would be sent to {url}"), ())
        } else if mismatches.is_empty() {
            Outcome::unchanged(format!(
                "{url} answered as expected, with the status {}",
                result["status"]
            ))
        } else {
            mismatches
                .extend(result["error"].as_str().map(|error| format!("The error was: {error}")));
            Outcome::failed(mismatches.join(" "))
        };
        outcome.result = outcome.result.filter(|_| !context.test);
        let warning = |name| format!("The argument `{name}` has no effect, and was ignored.");
        outcome.warnings.extend(ignored.into_iter().map(warning));
        Ok(outcome)
    }

    /// A sentence for each expectation that a result of `http.query` does not meet.
    fn mismatches(&self, result: &Value) -> Result<Vec<String>> {
        let mut mismatches = Vec::new();
        if let Some(wanted) = &self.text {
            let text = result["text"].as_str().unwrap_or_default();
            let is_found = match self.match_type {
                Comparison::Pcre => Regex::new(wanted)?.is_match(text)?,
                _ => text.contains(wanted),
            };
            mismatches
                .extend((!is_found).then(|| format!("Match text \"{wanted}\" was not found.")));
        }
        let (status, mut is_found) = (result["status"].to_string(), self.status.0.is_empty());
        for wanted in &self.status.0 {
            is_found |= match self.status_type {
                Comparison::Pcre => Regex::new(wanted)?.is_match(&status)?,
                _ => status == *wanted,
            };
        }
        let wanted = self.status.0.join(" or ");
        mismatches
            .extend((!is_found).then(|| format!("The status is {status}, and not {wanted}.")));
        Ok(mismatches)
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct WaitForSuccessfulQuery(Query);

impl State<BlockingContext> for WaitForSuccessfulQuery {
    const NAME: &str = "http.wait_for_successful_query";
    const HELP: &str = "Repeats the state http.query every `request_interval` seconds until it \
        succeeds, for `wait_for` seconds at most. The default is 300.";
    const EXTRA: ExtraArguments = Query::EXTRA;

    fn check(&self) -> Result<()> {
        self.0.check()
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let is_done = |result: &Value| self.0.mismatches(result).map_or(true, |it| it.is_empty());
        self.0.run(context, self.0.wait_for.unwrap_or(300.0), &is_done)
    }
}
