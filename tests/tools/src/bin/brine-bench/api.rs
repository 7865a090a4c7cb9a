//! Benchmarks `test.ping` through the API over TLS, with the same requests as for Salt's `salt-api`.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use brine_harness::{Api, Fleet, wait_for};
use brine_http::{Certificate, Trust};
use serde_json::{Value, json};

use crate::Sizes;
use crate::measure::{TIMEOUT, memory, repeat, timed};
use crate::report::Baseline::Salt as SALT;
use crate::report::Target::{AtLeast, AtMost, Unset};
use crate::report::{KB, MS, PER_SECOND, Report, SECONDS, TIMES, median};
use crate::salt::{SALT_DIR_VAR, Salt};

/// How many connections send calls at once.
const CLIENTS: usize = 64;

/// A signed-in client, which keeps its connection open.
struct Client {
    url: String,
    token: String,
    agent: ureq::Agent,
}

/// The API's address and its certificate.
struct Endpoint {
    address: SocketAddr,
    certificate: std::path::PathBuf,
    /// The value of `api`, and of Salt's `rest_cherrypy`.
    settings: Value,
}

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let (fleet, runs) = (Fleet::new(), sizes.quick_runs * 5);
    let endpoint = Endpoint::new(&fleet);
    let mut settings = Api::settings(&fleet, json!({"admin": [".*", "@runner", "@wheel"]}));
    settings["api"] = endpoint.settings.clone();
    let master = fleet.master("m1", settings);
    let minion = fleet.minion("web", &[&master], json!({}));
    let client = endpoint.sign_in();

    let alone = client.pings(runs);
    report.row("`test.ping` on one minion, through the API", &alone, MS, AtMost(8.0));
    let [rates] = repeat(sizes.slow_runs, || [endpoint.rate(&client, sizes.api_time)]);
    report.row(
        &format!("… such calls, on {CLIENTS} connections"),
        &rates,
        PER_SECOND,
        AtLeast(1000.0),
    );

    let (before, heap) = (client.pings(runs), memory(&master, "RssAnon"));
    let streams = Vec::from_iter((0..sizes.api_streams).map(|_| client.get("/v1/events/stream")));
    let watched = client.pings(runs);
    let each = (memory(&master, "RssAnon") - heap) / streams.len() as f64;
    report.row(
        &format!("… one call, with {} open event streams", streams.len()),
        &watched,
        MS,
        AtMost(8.0),
    );
    report.row(
        "… beside one just before, with none",
        &[median(&watched) / median(&before)],
        TIMES,
        Unset,
    );
    report.row("… the master's heap for each stream", &[each], KB, Unset);
    // They are read only now, so that the readers take no time from the master.
    for stream in streams {
        let returns = stream.lines().map_while(Result::ok).filter(|it| it.contains("/ret/web\""));
        assert_eq!(returns.take(runs).count(), runs, "every stream has every return");
    }
    drop((minion, master));
    beside_salt(&fleet, (&alone, &rates), sizes, report);
}

fn beside_salt(
    fleet: &Fleet,
    (alone, rates): (&[f64], &[f64]),
    sizes: &Sizes,
    report: &mut Report,
) {
    let endpoint = Endpoint::new(fleet);
    let passwords = fleet.write("passwords", format!("admin:{}\n", Api::PASSWORD));
    let settings = json!({
        "rest_cherrypy": endpoint.settings, "netapi_enable_clients": ["local"],
        "external_auth": {"file": {"^filename": passwords, "^filetype": "text", "admin": [".*"]}},
    });
    let Some(mut salt) = Salt::start(fleet, settings, &["web"]) else {
        return report.note(format!("Salt is left out, because `{SALT_DIR_VAR}` is not set."));
    };
    salt.spawn_api();
    let client = endpoint.sign_in();
    let seconds = client.pings(sizes.quick_runs);
    report.compare_and_chart(
        SALT,
        "`test.ping` on one minion, through the API",
        SECONDS,
        alone,
        &seconds,
    );
    let [salt_rates] = repeat(sizes.slow_runs, || [endpoint.rate(&client, sizes.api_time)]);
    let per_thousand = |rates: &[f64]| Vec::from_iter(rates.iter().map(|rate| 1000.0 / rate));
    let what = format!("1,000 such calls, at the rate of {CLIENTS} connections");
    report.compare(SALT, &what, SECONDS, &per_thousand(rates), &per_thousand(&salt_rates));
}

impl Endpoint {
    fn new(fleet: &Fleet) -> Self {
        let address = fleet.free_address();
        let pair = Certificate::generate(vec![address.ip().to_string()]).expect("it is made");
        let [certificate, key] = [("crt", pair.0), ("key", pair.1)]
            .map(|(kind, pem)| fleet.write(&format!("api-{}.{kind}", address.port()), pem));
        let settings = json!({
            "host": address.ip(), "port": address.port(), "ssl_crt": certificate, "ssl_key": key,
        });
        Self { address, certificate, settings }
    }

    fn client(&self, token: &str) -> Client {
        let agent = brine_http::agent(Trust::CaFile(&self.certificate), Some(TIMEOUT));
        let url = format!("https://{}", self.address);
        Client { url, token: token.into(), agent: agent.expect("the certificate is read") }
    }

    /// Waits until the API answers, and warms it with one job.
    fn sign_in(&self) -> Client {
        let credentials = json!({"username": "admin", "password": Api::PASSWORD, "eauth": "file"});
        let session = wait_for("the API", || self.client("").post("/login", &credentials).ok());
        let client = self.client(session[0]["token"].as_str().expect("a session has a token"));
        client.ping();
        client
    }

    /// Calls a second, while every connection sends one after another for `time`.
    fn rate(&self, signed_in: &Client, time: Duration) -> f64 {
        let (clients, began) =
            (Vec::from_iter((0..CLIENTS).map(|_| self.client(&signed_in.token))), Instant::now());
        let count = |client: &Client| {
            std::iter::repeat_with(|| client.ping()).take_while(|()| began.elapsed() < time).count()
                + 1
        };
        let calls: usize = thread::scope(|scope| {
            let threads = Vec::from_iter(clients.iter().map(|it| scope.spawn(move || count(it))));
            threads.into_iter().map(|thread| thread.join().expect("every call is answered")).sum()
        });
        calls as f64 / began.elapsed().as_secs_f64()
    }
}

impl Client {
    /// Returns the answer's `return`.
    fn post(&self, path: &str, body: &Value) -> anyhow::Result<Value> {
        let mut request = self.agent.post(format!("{}{path}", self.url));
        if !self.token.is_empty() {
            request = request.header("X-Auth-Token", &self.token);
        }
        let request = request.header("Accept", "application/json").content_type("application/json");
        let text = request.send(body.to_string())?.body_mut().read_to_string()?;
        let mut answer: Value = serde_json::from_str(&text)?;
        anyhow::ensure!(answer["return"].is_array(), "{text}");
        Ok(answer["return"].take())
    }

    /// Returns once the headers have arrived.
    fn get(&self, path: &str) -> impl BufRead + use<> {
        let request = self.agent.get(format!("{}{path}", self.url));
        let response = request.header("X-Auth-Token", &self.token).call().expect("it answers");
        assert_eq!(response.status(), 200);
        BufReader::new(response.into_body().into_reader())
    }

    fn ping(&self) {
        // With a shorter timeout, Salt would give up on a minion that has a queue.
        let call = json!([{"client": "local", "tgt": "web", "fun": "test.ping", "timeout": 600}]);
        assert_eq!(self.post("/", &call).expect("the API answers"), json!([{"web": true}]));
    }

    fn pings(&self, runs: usize) -> Vec<f64> {
        let [seconds] = repeat(runs, || [timed(|| self.ping()).0]);
        seconds
    }
}
