//! Prints predicted latencies by batch size, for each card. With `--csv`, prints `benches/predicted.csv`.

use mkml_engine::roofline::{ACCEPTANCE, Card, Policy, Rounds, for_the_report, predict, throughput_3p7s};
use mkml_model::Result;

const CLIENTS: [usize; 7] = [1, 3, 5, 8, 10, 16, 32];

fn main() -> Result<()> {
    if std::env::args().any(|argument| argument == "--csv") {
        print!("{}", for_the_report()?);
        return Ok(());
    }
    println!(
        "Predicted mean latency in seconds. Drafts are from a 0.5B model, and {ACCEPTANCE} of them are accepted.\n"
    );
    println!("| Clients | {} | `throughput_3p7s` |", CLIENTS.map(|clients| clients.to_string()).join(" | "));
    println!("|{}", "---|".repeat(CLIENTS.len() + 2));
    let policies =
        [(Policy::WholePrompts, "whole prompts"), (Policy::Spread, "prompts spread"), (Policy::Drafts, "and drafts")];
    let rows = Card::ALL.into_iter().flat_map(|card| policies.map(|policy| (card, policy)));
    for (card, (policy, name)) in rows.chain([(Card::H200_AT_47FA955, policies[0])]) {
        print!("| {} {}, {name} |", card.name, card.profile());
        for clients in CLIENTS {
            print!(" {:.3} |", predict(card, policy, Rounds::Settled, clients)?.mean_latency);
        }
        println!(" {:.2} |", throughput_3p7s(card, policy)?);
    }
    Ok(())
}
