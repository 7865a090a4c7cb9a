//! Modes, symlinks and empty directories from the file server, and the cache of other URLs.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use brine_harness::{Fleet, Repository, Site};
use serde_json::{Value, json};

use super::Host;

const TREE: &str = "mkdir -p t/empty t/d; echo a >t/d/run; chmod 755 t/d/run; echo b >t/plain; \
    ln -s d t/dir; ln -s /nowhere t/out";

const RECURSE: &str = "file.recurse: [name: @ROOT@/t, source: salt://t, clean: True, file_mode: keep, \
    keep_symlinks: True, include_empty: True]";

const LISTING: &str = r"find t -mindepth 1 -printf '%P %y %m %l\n' | sort | xargs";

#[test]
fn recurse_copies_modes_links_and_empty_directories_with_or_without_a_master() {
    for site in [Site::masterless(), Site::with_master()] {
        let host = Host(site);
        host.sh(&format!("mkdir -p t/empty; touch t/empty/stray; cd ../states; {TREE}"));
        let sls = format!(
            "r:\n  {RECURSE}\nm: {{file.managed: [name: @ROOT@/m, source: salt://t/dir/run, mode: keep]}}
e: {{file.recurse: [name: @ROOT@/e, source: salt://t/empty]}}"
        );
        assert!(host.0.apply(&sls, &["test=True"]).result("r")["result"].is_null());
        assert_eq!(host.sh("find . | wc -l"), "4\n");
        host.0.apply(&sls, &[]).assert_summary("r:changed m:changed e:changed");
        assert_eq!(
            host.sh(&format!("{LISTING}; stat -c %a m e")),
            "d d 755 d/run f 755 dir l 777 d empty d 755 out l 777 /nowhere plain f 644\n755\n755\n"
        );
        assert!(host.0.apply(&sls, &[]).results.iter().all(|it| it["changes"] == json!({})));

        host.sh("rm ../states/t/out");
        for (call, expected) in [
            ("cp.list_master_symlinks", json!({"t/dir": "d"})),
            ("cp.list_master_dirs prefix=t/", json!(["t/d", "t/dir", "t/empty"])),
            ("cp.stat_file salt://t/d/run", json!("0755")),
            (
                "cp.get_dir salt://t @/g",
                json!(["@/g/t/d/run", "@/g/t/dir/run", "@/g/t/empty", "@/g/t/plain"]),
            ),
        ] {
            let call = host.expand_paths(&format!("--out=json {call}"));
            let found = &host.0.call(&Vec::from_iter(call.split(' '))).ok().json()["local"];
            assert_eq!(found.to_string(), host.expand_paths(&expected.to_string()), "{call}");
        }
    }
}

#[test]
fn modes_and_links_come_from_git_too() {
    let (host, fleet) = (Host::new(""), Fleet::new());
    let repository = Repository::new(&fleet, "states");
    let sls = format!("r:\n  {RECURSE}").replace("@ROOT@/", &host.expand_paths("@/"));
    repository.commit(&[("main.sls", &sls)]);
    host.sh(&format!("cd {}; {TREE}", repository.path().display()));
    repository.git(&["add", "."]);
    repository.git(&["commit", "-m", "Add the tree"]);
    let settings = json!({"fileserver_backend": ["git"], "gitfs_base": "main", "gitfs_remotes": [repository.url()]});
    let master = fleet.master("m1", settings);
    fleet.prepare_minion("web", &[&master], json!({})).call(&["state.apply", "main"]).ok();
    assert_eq!(
        host.sh(LISTING),
        "d d 755 d/run f 755 dir l 777 d out l 777 /nowhere plain f 644\n"
    );
}

#[test]
fn a_cached_download_is_reused_while_its_etag_or_digest_holds() {
    const MD5: &str = "60b725f10c9c85c70d97880dfe8191b3";
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://me:hunter2@{}/app?token=hunter2", server.local_addr().unwrap());
    let (log, statuses) = mpsc::channel();
    std::thread::spawn(move || {
        for mut stream in server.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let is_current = request.iter().any(|line| line == "If-None-Match: \"1\"");
            let (status, body) = if is_current { (304, "") } else { (200, "a\n") };
            log.send(status).unwrap();
            write!(stream, "HTTP/1.0 {status} So\r\nETag: \"1\"\r\n\r\n{body}").unwrap();
        }
    });
    let host = Host::new("");
    let call = |arguments: &[&str]| host.0.minion.answer(&[&["--local"], arguments].concat());
    let managed = format!("managed: [name: '@/f', source: '{url}', use_etag: True]");
    assert_eq!(host.changes(&managed)["diff"], "New file");
    assert_eq!(host.changes(&managed), json!({}));
    assert_eq!(Vec::from_iter(statuses.try_iter()), [200, 304]);

    let cached = format!("cached: [name: '{url}', source_hash: {MD5}]");
    assert_eq!(host.changes(&cached), json!({}));
    assert_eq!(host.changes(&format!("not_cached: [name: '{url}']")), json!({"deleted": true}));
    host.assert_all_fail(&[(&cached.replace(MD5, &"f".repeat(32)), "has the digest")]);
    assert_eq!(host.apply(&[&cached], "test=True")[0]["result"], Value::Null);
    assert_eq!(call(&["cp.is_cached", &url]), "");
    assert!(host.changes(&cached)["hash"]["new"].is_string());
    let path = call(&["cp.cache_file", &url, &format!("source_hash={MD5}")]);
    assert!(
        path.as_str().is_some_and(|it| it.ends_with("/app") && !it.contains("hunter2")),
        "{path}"
    );
    assert_eq!(Vec::from_iter(statuses.try_iter()), [200, 200]);

    assert_eq!(call(&["cp.get_url", &url, "None"]), "a\n");
    assert_eq!(call(&["cp.get_url", &url]), path);
    call(&["cp.get_url", &url, &host.expand_paths("@/d/"), "makedirs=True"]);
    assert_eq!(host.sh("cat d/app"), "a\n");
}

#[test]
fn kept_links_need_their_targets_and_changes_have_salts_keys() {
    let host = Host(Site::masterless());
    host.sh(
        "touch in_the_way old; cd ../states; mkdir -p a/empty a/y b/x; touch a/x a/y/f b/x/f b/y
        ln -s empty a/e; ln -s e a/ee; ln -s y a/kept; ln -s x b/to_x; ln -s y b/to_y",
    );
    let sls = "r: {file.recurse: [name: @ROOT@/t, source: [salt://a, salt://b], merge: True, keep_symlinks: True]}
plain: {file.managed: [name: @ROOT@/plain, contents: a]}
private: {file.managed: [name: @ROOT@/private, source: salt://a/x, mode: 600]}
copy: {file.managed: [name: @ROOT@/copy, source: salt://a/x]}
d: {file.directory: [name: @ROOT@/in_the_way, backupname: old, force: True]}";
    assert!(host.0.apply(sls, &["test=True"]).result("d")["changes"]["forced"].is_string());
    let run = host.0.apply(sls, &[]);
    assert_eq!(host.sh("ls t | xargs"), "kept x y\n");
    let has_mode =
        ["plain", "private", "copy"].map(|id| run.result(id)["changes"].get("mode").is_some());
    assert_eq!(has_mode, [false, false, true]);
    let header = r"a: {test.nop: [name: {{ salt.slsutil.renderer(string='#jinja2: {}\rb\r', default_renderer='jinja') | trim | json }}]}";
    assert_eq!(host.0.apply(header, &[]).result("a")["name"], "b");
}
