//! Models by their Hugging Face ids, from a hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;

use serde_json::Value;

use crate::common::{Finished, command};
use crate::models::CONFIG;

/// It has one model, and lasts as long as the test.
fn start_hub() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let is_known = request[0].starts_with("GET /lab/small/resolve/main/config.json ");
            let status = if is_known { "200 OK" } else { "404 Not Found" };
            let size = CONFIG.len();
            let answer = format!(
                "HTTP/1.1 {status}\r\nx-repo-commit: {0}\r\netag: \"{0}\"\r\nconnection: close\r\n\
                 content-range: bytes 0-{1}/{size}\r\ncontent-length: {size}\r\n\r\n{CONFIG}",
                "a".repeat(40),
                size - 1,
            );
            let _ = stream.write_all(answer.as_bytes());
        }
    });
    address
}

fn serve(id: &str, home: &Path, hub: &str, is_offline: bool) -> Finished {
    let model = format!("inference.model={id}");
    let mut sim = command(&["sim", "llama-serving", "--set", &model, "--json"]);
    sim.env_clear().env("HF_HOME", home).env("HF_ENDPOINT", hub);
    sim.env("HF_HUB_OFFLINE", u8::from(is_offline).to_string()).output().unwrap().into()
}

#[test]
fn an_id_is_fetched_once_and_then_comes_from_the_cache() {
    let hub = start_hub();
    let home = tempfile::tempdir().unwrap();
    let error_text = serve("lab/small", home.path(), &hub, true).error_text();
    assert!(error_text.contains("HF_HUB_OFFLINE is set"), "{error_text}");
    for is_offline in [false, true] {
        let finished = serve("lab/small", home.path(), &hub, is_offline);
        let report: Value = serde_json::from_str(&finished.stdout).expect(&finished.stderr);
        assert_eq!(report["inference"]["parameters"], 61_875_200);
    }
    assert!(home.path().join("hub/models--lab--small/refs/main").exists());
    let error_text = serve("lab/other", home.path(), &hub, false).error_text();
    assert!(error_text.contains("`lab/other` is no folder here") && error_text.contains("404"));
}
