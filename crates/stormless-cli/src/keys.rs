//! `stormless keys`: inspects a guard's keys, and resolves the unknown ones.

use std::{collections::HashSet, ffi::OsString, io, io::Write, time::SystemTime};

use clap::{Subcommand, ValueEnum};
use http::{HeaderMap, Response, StatusCode};
use serde_json::{Value, json};
use stormless_core::{
    Key, call,
    call::Found,
    config::file::values::{Count, Limit, Wait},
    http::date,
};
use stormless_guard::{
    keys,
    keys::{Entry, Resolution},
    scope::Scope,
    store::{KeyId, Store},
};
use stormless_sidecar::{BoxError, guard::StoreName};

use crate::{
    exit::{Exit, Usage},
    log,
    send::{apply_headers, read_whole},
};

const MAX_RESPONSE: u64 = 16 << 20;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  stormless keys list --state unknown
  stormless keys show --key order-17 --scope account-4
  stormless keys resolve ID --applied 204
  stormless keys resolve ID --not-applied")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// The guard's store [default: sqlite:stormless-keys.db]
    #[arg(
        long,
        global = true,
        value_name = "STORE",
        env = "STORMLESS_STORE",
        hide_env_values = true
    )]
    store: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// List keys, the oldest first
    #[command(after_help = "\
Examples:
  stormless keys list --state unknown
  stormless keys list --store sqlite:orders.db --older-than 1h --json")]
    List(ListArgs),
    /// Show one key
    #[command(after_help = "\
Examples:
  stormless keys show ID
  stormless keys show --key order-17 --scope account-4")]
    Show(KeySelector),
    /// Resolve an unknown key, once you know whether its write happened
    #[command(after_help = r#"Examples:
  stormless keys resolve ID --applied 201 \
      -H 'Content-Type: application/json' -d '{"id":17}'
  stormless keys resolve --key order-17 --not-applied"#)]
    Resolve(Box<ResolveArgs>),
    /// Remove the expired keys now. A running guard does that by itself
    #[command(after_help = "Examples:\n  stormless keys purge --store sqlite:orders.db")]
    Purge,
    /// Tell the guards that the store may have lost keys, as after a restore from a backup
    #[command(after_help = "Examples:\n  stormless keys restored --store sqlite:orders.db")]
    Restored,
}

#[derive(clap::Args)]
struct ListArgs {
    /// Only keys in this state
    #[arg(long)]
    state: Option<StateName>,
    /// Only keys that were claimed at least this long ago
    #[arg(long, value_name = "DURATION")]
    older_than: Option<Wait>,
    /// List at most this many keys
    #[arg(long, value_name = "N", default_value = "1000")]
    limit: Count,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum StateName {
    Running,
    Unknown,
    Done,
    Cancelled,
}

#[derive(clap::Args)]
struct KeySelector {
    /// The id that `list` or the guard's log shows
    #[arg(required_unless_present = "key", conflicts_with = "key")]
    id: Option<String>,
    /// The idempotency key, instead of its ID
    #[arg(long, allow_hyphen_values = true)]
    key: Option<String>,
    /// Whose key it is, where the guard scopes keys by identity
    #[arg(long, value_name = "IDENTITY", conflicts_with = "id")]
    scope: Option<String>,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("resolution").required(true).args(["applied", "not_applied"]))]
struct ResolveArgs {
    #[command(flatten)]
    selector: KeySelector,
    /// The write happened; replay a response with this status
    #[arg(long, value_name = "STATUS", value_parser = clap::value_parser!(u16).range(200..600))]
    applied: Option<u16>,
    /// The write did not happen and is no longer running; release the key, so that a retry runs
    #[arg(long, conflicts_with_all = ["headers", "data"])]
    not_applied: bool,
    /// A header of that response, as 'Name: value', or @FILE with one on each line
    #[arg(short = 'H', long = "header", value_name = "HEADER")]
    headers: Vec<String>,
    /// That response's body: DATA, @FILE, or @- for standard input
    #[arg(short, long, value_name = "DATA", allow_hyphen_values = true)]
    data: Option<OsString>,
    /// How long that response is replayed. Give at least the guard's --retention
    #[arg(long, value_name = "DURATION", default_value = "24h")]
    retention: Limit,
}

impl KeySelector {
    fn id(&self) -> Result<KeyId, Usage> {
        let Some(key) = &self.key else {
            return Ok(self.id.as_deref().unwrap_or_default().trim().parse()?);
        };
        if key.starts_with('"') {
            return Err(Usage::of(
                "--key",
                "give it without the header's quotes, or give the record's id",
            ));
        }
        let key: Key = key.parse().map_err(|error| Usage::of("--key", error))?;
        // A key that is scoped by credentials has the anonymous id: the credentials are not part of
        // it.
        Ok(self.scope.as_ref().map_or_else(Scope::anonymous, Scope::identity).id_of(&key))
    }
}

impl ResolveArgs {
    fn resolution(&self) -> Result<Resolution, Usage> {
        let Some(status) = self.applied else { return Ok(Resolution::NotApplied) };
        let (mut headers, body) = (
            HeaderMap::new(),
            self.data.as_deref().map(|data| read_whole(data, MAX_RESPONSE)).transpose()?,
        );
        apply_headers(&mut headers, &self.headers)?;
        let mut response = Response::new(body.unwrap_or_default());
        (*response.status_mut(), *response.headers_mut()) =
            (StatusCode::from_u16(status)?, headers);
        Ok(Resolution::Applied { answer: Box::new(response), retention: self.retention.0 })
    }
}

/// A command whose arguments have been checked.
enum Job<'a> {
    List(&'a ListArgs),
    Show(KeyId),
    Resolve(KeyId, Resolution),
    Purge,
    Restored,
}

pub fn run(args: &Args) -> Result<Exit, Usage> {
    let job = match &args.command {
        Command::List(filter) => Job::List(filter),
        Command::Show(selector) => Job::Show(selector.id()?),
        Command::Resolve(resolve) => Job::Resolve(resolve.selector.id()?, resolve.resolution()?),
        Command::Purge => Job::Purge,
        Command::Restored => Job::Restored,
    };
    let store = StoreName::existing(args.store.as_deref())
        .map_err(|problem| Usage::of("--store", problem))?;
    crate::block_on(1, async {
        Ok(match execute(job, &*store.open_existing().await?).await {
            Ok((json, text)) => Exit::after_output(
                io::stdout()
                    .write_all(if args.json { format!("{json:#}\n") } else { text }.as_bytes()),
            ),
            Err(error) => {
                log::say(format_args!("error: {error}"));
                Exit::Failure
            }
        })
    })
}

/// Returns the result as JSON and as text.
async fn execute(job: Job<'_>, store: &dyn Store) -> Result<(Value, String), BoxError> {
    Ok(match job {
        Job::List(filter) => {
            let entries = list(filter, store).await?;
            (entries.iter().map(to_json).collect(), table(&entries))
        }
        Job::Show(id) => {
            let entry = keys::show(store, id)
                .await?
                .ok_or("there is no such key: it was never claimed, was released or has expired, or else the --scope or the --store is not the guard's")?;
            let json = to_json(&entry);
            let lines = json
                .as_object()
                .into_iter()
                .flatten()
                .map(|(name, value)| format!("{name:<15} {}\n", cell(value)));
            (json.clone(), lines.collect())
        }
        Job::Resolve(id, resolution) => {
            let state = match &resolution {
                Resolution::Applied { answer, .. } => {
                    if call::judge_stored_status(answer.status().as_u16()) != Found::Applied {
                        log::say(format_args!(
                            "stormless: only a 2xx or a 303 tells callers that their write happened; this response will not"
                        ));
                    }
                    "done"
                }
                _ => "absent",
            };
            keys::resolve(store, id, resolution).await?;
            (json!({ "id": id.to_string(), "state": state }), format!("{id} is now {state}\n"))
        }
        Job::Purge => {
            let purged = keys::purge(store).await?;
            (json!({ "purged": purged }), format!("expired keys removed: {purged}\n"))
        }
        Job::Restored => {
            store.record_loss().await?;
            let text = "an absent key no longer proves anything about a write from before now\n";
            (json!({ "restored": true }), text.into())
        }
    })
}

async fn list(filter: &ListArgs, store: &dyn Store) -> Result<Vec<Entry>, BoxError> {
    let state = filter.state.and_then(|state| state.to_possible_value());
    let (now, limit) = (SystemTime::now(), filter.limit.0 as usize);
    let (mut entries, mut seen) = (Vec::new(), HashSet::new());
    let visit = |entry: Entry| {
        let age = now.duration_since(entry.claimed_at).unwrap_or_default();
        let is_wanted = state.as_ref().is_none_or(|state| state.get_name() == entry.state.as_str())
            && filter.older_than.as_ref().is_none_or(|least| age >= least.0);
        if is_wanted && seen.insert(entry.id) {
            entries.push(entry);
        }
        entries.len() <= limit
    };
    keys::list(store, matches!(filter.state, Some(StateName::Running | StateName::Unknown)), visit)
        .await?;
    entries.sort_by_key(|entry| entry.claimed_at);
    if entries.len() > limit {
        entries.truncate(limit);
        log::say(format_args!(
            "stormless: there are more than these {limit}, and some may be older; raise --limit"
        ));
    }
    Ok(entries)
}

fn to_json(entry: &Entry) -> Value {
    json!({
        "id": entry.id.to_string(),
        "state": entry.state.as_str(),
        "status": entry.status.map(|status| status.as_u16()),
        "claimed_at": date::format(entry.claimed_at),
        "ends_at": date::format(entry.ends_at),
        "method": entry.method,
        "path": entry.path,
        "correlation_id": entry.correlation_id,
    })
}

/// Formats a table cell. Text such as the path comes from callers, so control characters are
/// escaped.
fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => stormless_report::printable(text),
        other => other.to_string(),
    }
}

fn table(entries: &[Entry]) -> String {
    const COLUMNS: [&str; 7] =
        ["id", "state", "status", "claimed_at", "method", "path", "correlation_id"];
    let rows = entries.iter().map(to_json).map(|json| COLUMNS.map(|name| cell(&json[name])));
    let line = |[id, state, status, claimed, method, path, correlation]: [String; 7]| {
        format!(
            "{id:<64}  {state:<9}  {status:<6}  {claimed:<24}  {method:<6}  {path:<24}  {correlation}\n"
        )
    };
    std::iter::once(COLUMNS.map(str::to_uppercase)).chain(rows).map(line).collect()
}
