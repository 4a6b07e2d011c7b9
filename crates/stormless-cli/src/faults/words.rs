//! Reads the values of `--script` and `--random`.

use stormless_faults::Fault;

const MAX_SCRIPT: usize = 1_000_000;

pub fn script(words: &[String]) -> Result<Vec<Fault>, String> {
    let mut script = Vec::new();
    for (number, word) in (1..).zip(words) {
        let context = format!("--script, fault {number}");
        let counted =
            word.split_once('x').and_then(|(count, rest)| Some((count.trim().parse().ok()?, rest)));
        let (count, fault) = counted.unwrap_or((1, word));
        if count > MAX_SCRIPT - script.len() {
            return Err(format!("{context}: a script holds up to a million faults; use --repeat"));
        }
        let fault: Fault = fault.parse().map_err(|error| format!("{context}: {error}"))?;
        script.extend(std::iter::repeat_n(fault, count));
    }
    Ok(script)
}

pub fn chances(words: &[String]) -> Result<Vec<(f64, Fault)>, String> {
    let read = |(number, word): (usize, &String)| {
        let context = format!("--random, fault {number}");
        let (percent, fault) = word
            .split_once("%=")
            .and_then(|(percent, fault)| Some((percent.trim().parse::<f64>().ok()?, fault)))
            .filter(|(percent, _)| (0.0..=100.0).contains(percent))
            .ok_or_else(|| format!("{context}: expected a chance and a fault, as in 10%=503"))?;
        Ok((percent / 100.0, fault.parse().map_err(|error| format!("{context}: {error}"))?))
    };
    (1..).zip(words).map(read).collect()
}
