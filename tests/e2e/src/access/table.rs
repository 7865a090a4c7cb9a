//! Every route, runner and wheel function, as a stranger, as limited users and as an admin. One that
//! has no row here fails its test.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use brine_harness::{Api, Fleet, Master, Minion, repo_path};
use serde_json::{Value, json};

/// The id of the host that only the admin may see.
const HIDDEN: &str = "vault";

/// The least that admits a function.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
enum Need {
    /// `@runner` or `@wheel`.
    Granted,
    /// `@MODULE`.
    Named,
    Full,
}

/// The decision comes before the arguments are read, so with this an admitted call does nothing.
const INERT: &str = "no_such_argument=1";

/// `JID` stands for a job of the admin's on both hosts.
const RUNNERS: &[(&str, &str, Need)] = &[
    ("audit.list", "", Need::Granted),
    ("auth.check", "limited web1 test.ping", Need::Full),
    ("backup.create", INERT, Need::Named),
    ("cache.grains", "*", Need::Granted),
    ("cluster.add", INERT, Need::Named),
    ("cluster.members", "", Need::Named),
    ("cluster.recover", INERT, Need::Named),
    ("cluster.remove", INERT, Need::Named),
    ("cluster.rotate_key", INERT, Need::Named),
    ("cluster.status", "", Need::Named),
    ("doc.runner", "", Need::Granted),
    ("doc.wheel", "", Need::Granted),
    ("fileserver.envs", INERT, Need::Granted),
    ("fileserver.file_list", INERT, Need::Granted),
    ("fileserver.status", "", Need::Named),
    ("fileserver.update", "", Need::Named),
    ("git_pillar.status", "", Need::Named),
    ("git_pillar.update", "", Need::Named),
    ("jobs.active", "", Need::Granted),
    ("jobs.cancel", INERT, Need::Granted),
    ("jobs.exit_success", "JID", Need::Granted),
    ("jobs.last_run", "function=test.ping", Need::Granted),
    ("jobs.list_job", "JID", Need::Granted),
    ("jobs.list_jobs", "", Need::Granted),
    ("jobs.list_jobs_filter", "100", Need::Granted),
    ("jobs.lookup_jid", "JID", Need::Granted),
    ("jobs.print_job", "JID", Need::Granted),
    ("manage.down", "", Need::Granted),
    ("manage.status", "", Need::Granted),
    ("manage.up", "", Need::Granted),
    ("manage.versions", "", Need::Granted),
    ("mine.get", "* test.ping", Need::Granted),
    ("pillar.show_pillar", "web1", Need::Granted),
    ("plan.delete", INERT, Need::Named),
    ("plan.list", "", Need::Named),
    ("plan.set", INERT, Need::Named),
    ("plan.show", INERT, Need::Named),
    ("reactor.list", "", Need::Named),
    ("reactor.test", INERT, Need::Named),
    ("resource.changes", "", Need::Granted),
    ("resource.conflicts", "", Need::Granted),
    ("resource.count", "", Need::Granted),
    ("resource.list", "", Need::Granted),
    ("resource.list_grains", "", Need::Granted),
    ("resource.query", "SELECT/**/*FROM/**/minion", Need::Granted),
    ("resource.refresh", INERT, Need::Granted),
    ("resource.schema", "", Need::Granted),
    ("resource.show_grains", "package web1/bash", Need::Granted),
    ("resource.status", "", Need::Granted),
    ("salt.cmd", INERT, Need::Named),
    ("salt.execute", "web1 test.ping", Need::Granted),
    ("saltutil.sync_all", INERT, Need::Named),
    ("saltutil.sync_modules", INERT, Need::Named),
    ("saltutil.sync_pillar", INERT, Need::Named),
    ("saltutil.sync_runners", INERT, Need::Named),
    ("saltutil.sync_utils", INERT, Need::Named),
    ("state.event", "* since=0 follow=False", Need::Granted),
    ("state.orch", INERT, Need::Granted),
    ("state.orch_show_sls", INERT, Need::Granted),
    ("state.orchestrate", INERT, Need::Granted),
    ("state.orchestrate_cancel", INERT, Need::Granted),
    ("state.orchestrate_high", INERT, Need::Granted),
    ("state.orchestrate_list", "", Need::Granted),
    ("state.orchestrate_pause", INERT, Need::Granted),
    ("state.orchestrate_resume", INERT, Need::Granted),
    ("state.orchestrate_show_sls", INERT, Need::Granted),
    ("state.orchestrate_single", INERT, Need::Granted),
    ("state.orchestrate_status", "JID", Need::Granted),
    ("state.orchestrate_watch", "JID", Need::Granted),
    ("state.sls", INERT, Need::Granted),
    ("status", "", Need::Named),
    ("test.arg", "", Need::Granted),
    ("test.sleep", "0", Need::Granted),
    ("token.code", "", Need::Granted),
    ("token.create", INERT, Need::Granted),
    ("token.list", "", Need::Granted),
    ("token.revoke", INERT, Need::Granted),
];

/// `@wheel` admits each of these.
const WHEEL: &str = "config.values key.accept key.accept_dict key.delete key.delete_dict key.finger
    key.finger_master key.gen key.gen_accept key.glob_match key.list key.list_all key.master_key_str
    key.name_match key.print key.reject key.reject_dict minions.connected";

const JOB: &str = r#"{"tgt": "vault", "fun": "test.ping"}"#;
const LOWSTATE: &str = r#"{"client": "local", "tgt": "vault", "fun": "test.ping"}"#;
const WRONG_PASSWORD: &str = r#"{"eauth": "file", "username": "none", "password": "wrong"}"#;

/// The route, the body, and the status for a stranger, the limited user and the admin.
const ROUTES: &[(&str, &str, [u16; 3])] = &[
    ("GET /", "", [200, 200, 200]),
    ("POST /", LOWSTATE, [401, 401, 200]),
    ("GET /app", "", [200, 200, 200]),
    ("GET /events", "", [401, 200, 200]),
    ("GET /favicon.ico", "", [200, 200, 200]),
    ("POST /hook", "{}", [401, 200, 200]),
    ("GET /jobs", "", [401, 401, 200]),
    ("GET /jobs/{jid}", "", [401, 401, 200]),
    ("GET /keys", "", [401, 401, 200]),
    ("POST /keys", r#"{"mid": "new"}"#, [401, 401, 200]),
    ("GET /keys/{id}", "", [401, 401, 200]),
    ("GET /login", "", [200, 200, 200]),
    ("POST /login", WRONG_PASSWORD, [401, 401, 401]),
    ("GET /login/oidc", "", [404, 404, 404]),
    ("GET /login/oidc/callback", "", [404, 404, 404]),
    ("POST /logout", "", [401, 200, 200]),
    ("GET /minions", "", [401, 401, 200]),
    ("POST /minions", JOB, [401, 401, 202]),
    ("GET /minions/{id}", "", [401, 401, 200]),
    ("POST /run", LOWSTATE, [401, 401, 200]),
    ("GET /static/page", "", [200, 200, 200]),
    ("GET /stats", "", [401, 200, 200]),
    ("POST /token", WRONG_PASSWORD, [401, 401, 401]),
    ("GET /v1/audit", "", [401, 200, 200]),
    ("GET /v1/changes", "", [401, 200, 200]),
    ("GET /v1/changes/stream", "", [401, 200, 200]),
    ("POST /v1/cli", "", [401, 400, 400]),
    ("GET /v1/counts", "", [401, 200, 200]),
    ("GET /v1/events", "", [401, 200, 200]),
    ("GET /v1/events/stream", "", [401, 200, 200]),
    ("GET /v1/jobs", "", [401, 403, 200]),
    ("POST /v1/jobs", JOB, [401, 403, 202]),
    ("GET /v1/jobs/{jid}", "", [401, 200, 200]),
    ("POST /v1/jobs/{jid}/cancel", "", [401, 403, 200]),
    ("GET /v1/jobs/{jid}/returns", "", [401, 200, 200]),
    ("GET /v1/jobs/{jid}/returns/stream", "", [401, 200, 200]),
    ("GET /v1/openapi.json", "", [200, 200, 200]),
    ("POST /v1/query", r#"{"sql": "SELECT id FROM minion"}"#, [401, 200, 200]),
    ("GET /v1/resources", "", [401, 200, 200]),
    ("GET /v1/resources/{type}/{id}", "", [401, 404, 200]),
    ("GET /v1/runners", "", [401, 403, 200]),
    ("POST /v1/runners/{fun}", "{}", [401, 403, 200]),
    ("GET /v1/runs", "", [401, 200, 200]),
    ("POST /v1/runs", r#"{"mods": "missing"}"#, [401, 403, 422]),
    ("GET /v1/runs/{jid}", "", [401, 404, 404]),
    ("POST /v1/runs/{jid}/cancel", "", [401, 404, 404]),
    ("POST /v1/runs/{jid}/pause", "", [401, 404, 404]),
    ("POST /v1/runs/{jid}/resume", "", [401, 404, 404]),
    ("GET /v1/runs/{jid}/stream", "", [401, 404, 404]),
    ("GET /v1/schema", "", [401, 200, 200]),
    ("GET /v1/whoami", "", [401, 200, 200]),
];

/// The calls besides `route` that make a router serve something.
const HIDING_CALLS: [&str; 4] = [".nest", ".route_service(", ".fallback", "Router::route"];

/// The files with those calls, or with paths from the settings: how many, and the paths to try.
const OTHER_ROUTES: &[(&str, usize, &[&str])] = &[
    ("http/files.rs", 3, &["/app", "/static/page"]),
    ("http/hook.rs", 2, &["/hook"]),
    ("http/mod.rs", 2, &[]),
];

struct Site {
    master: Master,
    jid: String,
    _minions: [Minion; 2],
}

fn site(fleet: &Fleet) -> Site {
    let web = json!({"web*": [".*"]});
    let mut named = vec![web.clone()];
    named.extend(RUNNERS.iter().map(|row| json!(format!("@{}", row.0.split('.').next().unwrap()))));
    let users = json!({
        "limited": [{"web*": ["test.*"]}],
        "runner": [web, "@runner"],
        "wheel": [web, "@wheel"],
        "named": named,
        "admin": [".*", "@runner", "@wheel", "@jobs"],
    });
    fs::create_dir(fleet.dir().join("files")).unwrap();
    let page = fleet.write("files/page", "text");
    let api = json!({"app": page, "favicon": page, "static": fleet.dir().join("files")});
    let master = fleet.api_master("m1", users, json!({"api": api}));
    let source = json!({"file": fleet.write("p.csv", "id\nbash\n"), "per_host": true});
    let settings =
        json!({"resource_sources": {"package": source}, "mine_functions": {"test.ping": []}});
    let minions = ["web1", HIDDEN].map(|id| fleet.minion(id, &[&master], settings.clone()));
    master.wait_for_count(json!({"package": 2}));
    master.job(&["-L", &format!("web1,{HIDDEN}"), "test.ping"]);
    let jobs = master.answer(&["jobs.list_jobs", "search_function=test.ping"]);
    let jid = jobs.as_object().unwrap().keys().next().unwrap().clone();
    Site { master, jid, _minions: minions }
}

fn names(listing: &Value) -> BTreeSet<&str> {
    listing.as_object().unwrap().keys().map(String::as_str).collect()
}

#[test]
fn every_runner_and_wheel_function_has_a_rule_and_shows_no_hidden_host() {
    let fleet = Fleet::new();
    let Site { master, jid, .. } = &site(&fleet);
    let stranger = Api::of(master);
    let [limited, runner, wheel, named, admin] =
        ["limited", "runner", "wheel", "named", "admin"].map(|user| stranger.login(user));
    let mut faults = Vec::new();

    let rows = BTreeSet::from_iter(RUNNERS.iter().map(|row| row.0));
    assert_eq!(names(&master.answer(&["doc.runner"])), rows);
    let mut shown_to_admin = 0;
    for &(fun, arguments, need) in RUNNERS {
        let arg = Vec::from_iter(arguments.split_whitespace().map(|it| it.replace("JID", jid)));
        for (user, api, has) in [
            ("a stranger", &stranger, None),
            ("limited", &limited, None),
            ("wheel", &wheel, None),
            ("runner", &runner, Some(Need::Granted)),
            ("named", &named, Some(Need::Named)),
            ("admin", &admin, Some(Need::Full)),
        ] {
            let answer = api.call(json!({"client": "runner", "fun": fun, "arg": arg}));
            let shows_hidden = answer.body.contains(HIDDEN);
            let may_show = has == Some(Need::Full) || need > Need::Granted;
            if (answer.status != 401) != (has >= Some(need)) || (shows_hidden && !may_show) {
                faults.push(format!("{fun} as {user}: {} {:.300}", answer.status, answer.body));
            }
            shown_to_admin += usize::from(shows_hidden && user == "admin" && need == Need::Granted);
        }
    }

    let rows = BTreeSet::from_iter(WHEEL.split_whitespace());
    assert_eq!(master.answer(&["doc.wheel"]), json!(rows));
    for fun in rows {
        for (api, is_admitted) in [
            (&stranger, false),
            (&limited, false),
            (&runner, false),
            (&wheel, true),
            (&admin, true),
        ] {
            for client in ["wheel", "wheel_async"] {
                let answer = api.call(json!({"client": client, "fun": fun, "arg": [INERT]}));
                if (answer.status != 401) != is_admitted {
                    faults.push(format!("{client} {fun}: {} {:.300}", answer.status, answer.body));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(shown_to_admin >= 15, "only {shown_to_admin} rows could have shown the hidden host");
}

/// The paths that are outside the OpenAPI description, which a running master does not list. Fails
/// on a route whose path the source does not show.
fn paths_in_source(file: &Path) -> Result<BTreeSet<String>, String> {
    let mut paths = BTreeSet::new();
    if file.is_dir() {
        for entry in fs::read_dir(file).unwrap() {
            paths.extend(paths_in_source(&entry.unwrap().path())?);
        }
        return Ok(paths);
    }
    let source = fs::read_to_string(file).unwrap_or_default();
    let code = source.split("\n#[cfg(test)]\nmod tests {").next().unwrap();
    // The metrics have a port of their own.
    if !code.contains("Router") || file.ends_with("server/monitoring.rs") {
        return Ok(paths);
    }
    let mut others = HIDING_CALLS.iter().map(|call| code.matches(call).count()).sum::<usize>();
    for arguments in code.split(".route(").skip(1) {
        match arguments.trim_start().strip_prefix('"').and_then(|it| it.split_once('"')) {
            Some((path, _)) => drop(paths.insert(path.to_owned())),
            None => others += 1,
        }
    }
    let row = OTHER_ROUTES.iter().find(|row| file.ends_with(row.0));
    paths.extend(row.into_iter().flat_map(|row| row.2).map(|&path| path.to_owned()));
    match others == row.map_or(0, |row| row.1) {
        true => Ok(paths),
        false => Err(format!("{file:?} has a route without a row")),
    }
}

#[test]
fn no_way_of_adding_a_route_escapes_the_table() {
    let fleet = Fleet::new();
    let scan = |call: &str| paths_in_source(&fleet.write("new.rs", format!("Router::new(){call}")));
    assert_eq!(scan(".route(\n    \"/new\", get(new))"), Ok(["/new".to_owned()].into()));
    for call in [
        ".route(PATH, get(new))",
        ".route_service(\"/new\", new)",
        ".nest(\"/new\", v1::routes())",
        ".nest_service(\"/new\", new)",
        ".fallback(new)",
        ".fallback_service(new)",
    ] {
        assert!(scan(call).is_err(), "{call}");
    }
}

#[test]
fn every_route_has_a_rule_and_shows_no_hidden_host() {
    let fleet = Fleet::new();
    let Site { master, jid, .. } = &site(&fleet);
    let stranger = Api::of(master);
    let send = |api: &Api, route: &str, body: &str| {
        let (method, path) = route.split_once(' ').unwrap();
        let values =
            [("{jid}", &**jid), ("{id}", HIDDEN), ("{type}", "minion"), ("{fun}", "manage.up")];
        let path = values.iter().fold(path.to_owned(), |path, (name, it)| path.replace(name, it));
        if method == "GET" && (path == "/events" || path.ends_with("/stream")) {
            return (api.stream(&path).status, String::new());
        }
        let answer = api.request(method, &path, body.as_bytes());
        (answer.status, answer.body)
    };

    let description = stranger.login("admin").get("/v1/openapi.json").ok().json();
    let mut paths = BTreeSet::from_iter(names(&description["paths"]).into_iter().map(String::from));
    paths.extend(paths_in_source(&repo_path("master")).unwrap());
    let methods = ["GET", "POST", "PUT", "PATCH", "DELETE"];
    let routes = paths.iter().flat_map(|path| methods.map(|method| format!("{method} {path}")));
    let served = BTreeSet::from_iter(routes.filter(|route| send(&stranger, route, "").0 != 405));
    assert_eq!(served, BTreeSet::from_iter(ROUTES.iter().map(|row| row.0.to_owned())));

    let sign_in = || [stranger.clone(), stranger.login("limited"), stranger.login("admin")];
    let (signed_in, mut faults) = (sign_in(), Vec::new());
    for &(route, body, expected) in ROUTES {
        let users = if route == "POST /logout" { sign_in() } else { signed_in.clone() };
        let answers = users.map(|api| send(&api, route, body));
        // A user's own refusals and requests name what they asked for.
        let may_echo = route == "GET /v1/audit" || route.contains("{id}");
        let leaks = !may_echo && answers[..2].iter().any(|(_, body)| body.contains(HIDDEN));
        if leaks || answers.each_ref().map(|answer| answer.0) != expected {
            let shown = answers.map(|(status, body)| format!("{status} {body:.200}"));
            faults.push(format!("{route}: {shown:?}"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
