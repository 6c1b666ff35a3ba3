//! `mkml_core`, as another program would use it.

use std::path::Path;

use mkml_core::{
    Backend, BackendOptions, DeviceChoice, Error, Model, OpenOptions, Options, QuantizedModel, StartOptions,
};
use mkml_engine::Rejection;
use serde_json::json;

use crate::checkpoint::Fixture;
use crate::process::mkml;

fn on_cpu(folder: &Path) -> Model {
    let mut options = BackendOptions::default();
    options.device = DeviceChoice::Cpu;
    let quantized =
        QuantizedModel::open(folder.to_str().unwrap(), &OpenOptions::default(), Backend::choose(&options).unwrap());
    quantized.unwrap().start(&StartOptions::default()).unwrap()
}

#[tokio::test]
async fn the_library_gives_the_best_of_eight_that_the_command_does() {
    let fixture = Fixture::new();
    let folder = fixture.quantized("q4");
    let model = on_cpu(&folder);

    let options = Options { candidates: 8, max_tokens: 12, seed: Some(3), ..Options::default() };
    let ranking = model.best_of("Hello", options.clone()).await.unwrap();
    let flags = ["--prompt=Hello", "--best-of=8", "--max-tokens=12", "--seed=3", "--top-k=0"];
    let expected = mkml("generate").arg(&folder).args(flags).json();
    assert_eq!(ranking.candidates.len(), 8);
    for (ranked, expected) in ranking.candidates.iter().zip(expected["candidates"].as_array().unwrap()) {
        assert_eq!(json!(ranked.reply.scores.tokens), expected["token_ids"]);
    }
    let usual = model.best_of("Hello", Options { ignore_eos: true, ..Options::default() }).await.unwrap();
    assert!(matches!(&usual.candidates[..], [only] if only.reply.scores.tokens.len() == 64));
    assert!(matches!(
        model.best_of(&"a".repeat(3000), options).await,
        Err(Error::Rejected(Rejection::PastContext { .. }))
    ));
}

#[path = "../../../core/examples/chat.rs"]
#[expect(dead_code, reason = "the test calls the example's work, and not its main")]
mod example;

#[tokio::test]
async fn the_example_gives_the_reply_that_the_server_does() {
    let fixture = Fixture::new();
    let folder = fixture.quantized("q4");
    let server = mkml("serve").arg(&folder).listening();
    let history = [json!({ "sender": "You", "message": "Who is there?" })];
    let body = json!({ "bot_name": "Mira", "user_name": "You", "chat_history": history, "seed": 1 });
    let reply = example::reply(on_cpu(&folder), "Who is there?").await.unwrap();
    assert_eq!(server.ask("/chat", body).await["model_output"], reply);
}
