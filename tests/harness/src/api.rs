//! A master that serves the API without TLS, and a small HTTP client for it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::{Value, json};

use crate::{Fleet, Master, TIMEOUT};

/// [`Api::PASSWORD`] as bcrypt at its lowest cost.
const PASSWORD_HASH: &str = "$2y$04$nDOMrq2yYt1v3/scZFPgvuub8Qj93OHbFrO6PoPqKkVqU3zGbXZca";

/// Sends each request on a new connection.
#[derive(Clone)]
pub struct Api {
    pub address: SocketAddr,
    headers: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

/// A response that is read as server-sent events.
pub struct EventStream {
    pub status: u16,
    body: BufReader<Box<dyn Read + Send>>,
}

#[derive(Debug, Default)]
pub struct Sse {
    pub id: Option<String>,
    pub event: Option<String>,
    pub data: Value,
}

impl Fleet {
    /// Starts a master with [`Api::settings`] and `settings`. The keys of `api` are merged.
    #[track_caller]
    pub fn api_master(&self, id: &str, users: Value, settings: Value) -> Master {
        let mut all = Api::settings(self, users);
        for (key, value) in settings.as_object().expect("settings are a map") {
            match (key.as_str(), value) {
                ("api", Value::Object(options)) => {
                    options.iter().for_each(|(name, it)| all["api"][name] = it.clone());
                }
                _ => all[key] = value.clone(),
            }
        }
        self.master(id, all)
    }

    /// Starts a cluster whose members have the same users, and each an API.
    #[track_caller]
    pub fn api_cluster<const N: usize>(&self, users: Value, settings: Value) -> [Master; N] {
        let mut masters = self.prepare_cluster::<N>(settings);
        for master in &mut masters {
            master.configure(Api::settings(self, users.clone()));
            master.start();
        }
        for master in &masters {
            master.wait_for_answer(&["cluster.members"], |it| {
                it["ready"] == true && it["planned"] == N
            });
        }
        masters
    }
}

impl Api {
    /// Every user's password.
    pub const PASSWORD: &str = "correct-horse";

    /// Settings for an API on a free port, with every client enabled. `users` maps names to rules.
    /// They are written to the fleet's file `htpasswd`.
    pub fn settings(fleet: &Fleet, mut users: Value) -> Value {
        let names = users.as_object().expect("users are a map").keys();
        let lines: String = names.map(|name| format!("{name}:{PASSWORD_HASH}\n")).collect();
        users["^filename"] = json!(fleet.write("htpasswd", lines));
        users["^filetype"] = "htpasswd".into();
        let address = fleet.free_address();
        json!({
            "api": {"host": address.ip(), "port": address.port(), "disable_ssl": true},
            "external_auth": {"file": users},
            "netapi_enable_clients": [
                "local", "local_async", "local_batch", "local_subset",
                "runner", "runner_async", "wheel", "wheel_async",
            ],
        })
    }

    /// A client without credentials.
    pub fn of(master: &Master) -> Self {
        let port = master.setting("api")["port"].as_u64().expect("it has an API");
        Self { address: SocketAddr::new(master.address().ip(), port as u16), headers: Vec::new() }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    #[track_caller]
    pub fn login(&self, user: &str) -> Self {
        let credentials = json!({"username": user, "password": Self::PASSWORD, "eauth": "file"});
        let session = self.post("/login", &credentials).returned();
        self.with_token(session["token"].as_str().expect("a session has a token"))
    }

    pub fn with_token(&self, token: &str) -> Self {
        self.with_header("X-Auth-Token", token)
    }

    /// Adds or replaces a header.
    pub fn with_header(&self, name: &str, value: &str) -> Self {
        let mut api = self.clone();
        api.headers.retain(|(other, _)| !other.eq_ignore_ascii_case(name));
        api.headers.push((name.into(), value.into()));
        api
    }

    pub fn token(&self) -> &str {
        header(&self.headers, "X-Auth-Token").expect("it has signed in")
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Answer {
        self.request("GET", path, b"")
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.request("POST", path, body.to_string().as_bytes())
    }

    /// Posts a lowstate, or a list of them, to `/`.
    #[track_caller]
    pub fn call(&self, lowstate: Value) -> Answer {
        self.post("/", &lowstate)
    }

    /// The body is labelled as JSON, unless the client has a `Content-Type`.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: &[u8]) -> Answer {
        let (mut answer, mut reader) = self.send(method, path, body);
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).expect("the response is complete");
        answer.body = String::from_utf8_lossy(&bytes).into_owned();
        answer
    }

    /// Returns once the response's headers have arrived.
    #[track_caller]
    pub fn stream(&self, path: &str) -> EventStream {
        let (answer, reader) = self.send("GET", path, b"");
        EventStream { status: answer.status, body: BufReader::new(reader) }
    }

    /// Returns the status once the headers have arrived, and the body to read.
    #[track_caller]
    pub fn open(&self, method: &str, path: &str, body: &[u8]) -> (u16, Box<dyn Read + Send>) {
        let (answer, reader) = self.send(method, path, body);
        (answer.status, reader)
    }

    #[track_caller]
    fn send(&self, method: &str, path: &str, body: &[u8]) -> (Answer, Box<dyn Read + Send>) {
        let defaults = [
            ("Host", self.address.to_string()),
            ("Connection", "close".into()),
            ("Content-Type", "application/json".into()),
            ("Content-Length", body.len().to_string()),
        ];
        let mut head = format!("{method} {path} HTTP/1.1\r\n");
        let missing = defaults.iter().filter(|(name, _)| header(&self.headers, name).is_none());
        head.extend(missing.map(|(name, value)| format!("{name}: {value}\r\n")));
        head.extend(self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        let mut stream = TcpStream::connect(self.address).expect("the API listens");
        stream.set_read_timeout(Some(*TIMEOUT)).expect("the timeout is valid");
        stream.write_all(&[head.as_bytes(), b"\r\n", body].concat()).expect("the request is sent");

        let mut reader = BufReader::new(stream);
        let mut lines = (&mut reader).lines().map(|line| line.expect("the headers arrive"));
        let status = lines.next().and_then(|line| line.split(' ').nth(1)?.parse().ok());
        let headers = Vec::from_iter(lines.map_while(|line| {
            line.split_once(':').map(|(name, value)| (name.to_owned(), value.trim().to_owned()))
        }));
        let reader: Box<dyn Read + Send> = match header(&headers, "Transfer-Encoding") {
            Some(_) => Box::new(Chunks { reader, left: 0, has_ended: false }),
            None => Box::new(reader),
        };
        let status = status.expect("the response has a status");
        (Answer { status, headers, body: String::new() }, reader)
    }
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.headers, name)
    }

    /// Asserts a status of 2xx.
    #[track_caller]
    pub fn ok(self) -> Self {
        assert!((200..300).contains(&self.status), "{self:?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.body) {
            Ok(value) => value,
            Err(error) => panic!("{error}: {self:?}"),
        }
    }

    /// Asserts success, and returns the first item of salt-api's `return`.
    #[track_caller]
    pub fn returned(self) -> Value {
        self.ok().json()["return"][0].take()
    }
}

impl EventStream {
    /// The next event that has data, or `None` if the stream has ended.
    #[track_caller]
    pub fn next_event(&mut self) -> Option<Sse> {
        let (mut event, began) = (Sse::default(), std::time::Instant::now());
        for line in (&mut self.body).lines() {
            assert!(began.elapsed() < *TIMEOUT, "gave up waiting for an event");
            let line = line.ok()?;
            match line.split_once(':').map(|(name, value)| (name, value.trim_start())) {
                Some(("id", id)) => event.id = Some(id.into()),
                Some(("event", name)) => event.event = Some(name.into()),
                Some(("data", text)) => {
                    event.data = serde_json::from_str(text).expect("it is JSON")
                }
                None if !event.data.is_null() => return Some(event),
                _ => {}
            }
        }
        None
    }
}

fn header<'a>(headers: &'a [(String, String)], name: &str) -> Option<&'a str> {
    headers.iter().find(|(other, _)| other.eq_ignore_ascii_case(name)).map(|(_, it)| it.as_str())
}

/// Decodes the chunked transfer encoding.
struct Chunks {
    reader: BufReader<TcpStream>,
    /// The unread bytes of the current chunk.
    left: u64,
    has_ended: bool,
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let cut_short = || std::io::Error::from(std::io::ErrorKind::UnexpectedEof);
        while self.left == 0 && !self.has_ended {
            let line = (&mut self.reader).lines().next().ok_or_else(cut_short)??;
            if let Ok(size) = u64::from_str_radix(&line, 16) {
                (self.left, self.has_ended) = (size, size == 0);
            }
        }
        let count = (&mut self.reader).take(self.left).read(buffer)?;
        self.left -= count as u64;
        if count == 0 && !self.has_ended { Err(cut_short()) } else { Ok(count) }
    }
}
