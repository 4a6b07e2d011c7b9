//! Runs the commands of `docs/tutorial.md`, and compares their output with what the page shows.

use std::{net::SocketAddr, path::Path, process::Command};

use tempfile::TempDir;

use crate::support::{
    PATIENCE,
    processes::{Process, private_address},
};

const PAGE: &str = include_str!("../../../../docs/tutorial.md");
const SERVICE_PORT: &str = "8080";
const OTHER_PORTS: [&str; 3] = ["7500", "7600", "7601"];

/// A command in a `console` block, and the output that the page shows for it.
struct Step {
    command: String,
    output: String,
}

#[tokio::test]
#[ignore = "needs curl and Python: run .ci/with-stores"]
async fn the_tutorial_shows_what_its_commands_print() {
    // All private addresses of one process have the same host.
    let service = private_address();
    let mut page = PAGE.replace(SERVICE_PORT, &service.port().to_string());
    for port in OTHER_PORTS {
        page = page.replace(port, &private_address().port().to_string());
    }
    let page = page.replace("127.0.0.1", &service.ip().to_string());

    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("service.py"), blocks(&page, "python").concat()).unwrap();

    // Dropping a server kills it, also when an assertion fails.
    let mut servers = Vec::new();
    let mut printed = String::new();
    for Step { mut command, output } in steps(&page) {
        if let Some(server) = command.strip_suffix(" &") {
            let address = listen_address(server).unwrap_or(service);
            let server = shell(&format!("exec {server}"));
            servers.push(Process::spawn(server, folder.path(), address).await);
            continue;
        }
        if command.starts_with("stormless reconcile") {
            // The reader is told to copy this command, since it has the time of their own write.
            let suggested = printed.lines().next_back().unwrap();
            assert_eq!(stable_words(suggested), stable_words(&command));
            command = suggested.to_owned();
        }
        printed = run(&command, folder.path()).await;
        assert_eq!(stable_words(&printed), stable_words(&output), "$ {command}\n{printed}");
    }

    // These fail if a change to the page's layout has made the loop skip its commands.
    assert_eq!(servers.len(), 1 + OTHER_PORTS.len());
    let ledger = std::fs::read_to_string(folder.path().join("ledger.txt")).unwrap();
    assert_eq!(ledger, "apple\nbanana\nbanana\nbanana\ncherry\nlemon\nmango\n");
}

/// The contents of the code blocks in `language`.
fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

fn steps(page: &str) -> Vec<Step> {
    let mut steps = Vec::new();
    for line in blocks(page, "console").concat().replace("\\\n", "").lines() {
        if let Some(command) = line.strip_prefix("$ ") {
            steps.push(Step { command: command.to_owned(), output: String::new() });
        } else {
            let step = steps.last_mut().unwrap();
            step.output.push_str(line);
            step.output.push('\n');
        }
    }
    steps
}

fn listen_address(command: &str) -> Option<SocketAddr> {
    let (_, rest) = command.split_once("--listen ")?;
    Some(rest.split_whitespace().next()?.parse().unwrap())
}

/// A shell that runs `script`, in which `stormless` is the binary under test.
fn shell(script: &str) -> Command {
    let binaries = Path::new(env!("CARGO_BIN_EXE_stormless")).parent().unwrap();
    let mut command = Command::new("/bin/sh");
    command.arg("-c").arg(format!("PATH=\"$0:$PATH\"; exec 2>&1; {script}")).arg(binaries);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command
}

/// What `script` prints to stdout and stderr, in the order that a terminal would show.
async fn run(script: &str, folder: &Path) -> String {
    let mut command = tokio::process::Command::from(shell(script));
    command.current_dir(folder).kill_on_drop(true);
    let output = tokio::time::timeout(PATIENCE, command.output()).await.expect(script).unwrap();
    String::from_utf8(output.stdout).unwrap()
}

/// The words of `text`, with `*` for pauses and timestamps. Comparing words lets the page wrap long
/// lines.
fn stable_words(text: &str) -> Vec<&str> {
    let mut words: Vec<&str> = text.split_whitespace().collect();
    for index in 1..words.len() {
        if words[index] == "ms" {
            words[index - 1] = "*";
        } else if words[index - 1] == "--first-sent" {
            words[index] = "*";
        }
    }
    words
}
