"""A server on loopback that behaves as the source of vLLM 0.36 does, with transformers and peft as its engine."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel

from tests import reference

NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
OTHER_FIELDS = {"model", "prompt", "max_tokens", "seed", "stop", "stop_token_ids", "ignore_eos", "allowed_token_ids"}
OTHER_FIELDS |= {"logprobs", "return_token_ids", "presence_penalty", "frequency_penalty", "watermarking"}


def error(status, message):
    return status, {"error": {"message": message, "type": "Error", "param": None, "code": status}}


@dataclass
class FakeVllm:
    """The server's options and state. Like a chat model's, its defaults for sampling are not neutral."""

    base: Path
    defaults: dict = field(default_factory=lambda: {"top_k": 3, "top_p": 0.5, "min_p": 0.9, "repetition_penalty": 9})
    logprobs_mode: str = "processed_logprobs"
    max_model_len: int = 128
    max_lora_rank: int = 16
    api_key: str | None = None
    allows_runtime_lora: bool = True
    applies_adapters: bool = True
    distort: object = None
    """A function that changes the logits, as another engine's numerics would."""
    fault: object = None
    """A function of the route, the body and the proper reply, which may return another. `HANG` and `DROP` are some."""
    loaded: dict = field(default_factory=dict)
    """The path of each adapter that is loaded, by name."""
    engines: dict = field(default_factory=dict)
    """Each name's model. Unloading leaves it here, as vLLM's prefix cache keeps what it computed under that name."""
    samples: dict = field(default_factory=dict)
    """Each adapter's log-probabilities, by the prompt's and the sample's tokens."""

    HANG = "hang"
    DROP = "drop"

    def answer(self, route, body, authorization):
        if self.api_key and authorization != f"Bearer {self.api_key}":
            return 401, {"error": "Unauthorized"}
        if route not in ("models", "completions") and not self.allows_runtime_lora:
            return 404, {"detail": "Not Found"}
        with torch.random.fork_rng(), torch.no_grad():
            reply = getattr(self, route)(body)
        return (self.fault and self.fault(route, body, reply)) or reply

    def models(self, _):
        cards = [{"id": name, "root": path, "max_model_len": None} for name, path in self.loaded.items()]
        return 200, {"data": [{"id": "served", "root": str(self.base), "max_model_len": self.max_model_len}, *cards]}

    def load_lora_adapter(self, body):
        name, path = body["lora_name"], body["lora_path"]
        if name in self.loaded:
            return error(400, f"The lora adapter '{name}' has already been loaded.")
        if not Path(path).is_absolute() or not Path(path, "adapter_config.json").exists():
            return error(404, f"Loading lora {name} failed: No adapter found for {path}")
        if (rank := json.loads(Path(path, "adapter_config.json").read_text())["r"]) > self.max_lora_rank:
            return error(500, f"LoRA rank {rank} is greater than max_lora_rank {self.max_lora_rank}.")

        model = reference.load(self.base)
        self.engines.setdefault(name, PeftModel.from_pretrained(model, path) if self.applies_adapters else model)
        self.loaded[name] = path
        return 200, "Success"

    def unload_lora_adapter(self, body):
        return (200, "Success") if self.loaded.pop(body["lora_name"], None) else error(404, "It cannot be found.")

    def completions(self, body):
        assert body.keys() <= OTHER_FIELDS | NEUTRAL.keys() and -(2**63) <= body["seed"] < 2**63
        if body["model"] not in self.loaded:
            return error(404, f"The model `{body['model']}` does not exist.")
        model, prompt = self.engines[body["model"]], body["prompt"]
        stop_ids = body.get("stop_token_ids", []) + ([] if body.get("ignore_eos") else [model.config.eos_token_id])
        max_tokens = min(body.get("max_tokens", 16), self.max_model_len - len(prompt))
        generator = torch.Generator().manual_seed(body["seed"])

        ids, log_probs = [], []
        while len(ids) < max_tokens and not (ids and ids[-1] in stop_ids):
            logits = model(torch.tensor([prompt + ids])).logits[0, -1]
            logits = self.distort(logits) if self.distort else logits
            processed = process(logits.clone(), prompt + ids, NEUTRAL | self.defaults | body).log_softmax(0)
            ids.append(int(torch.multinomial(processed.exp(), 1, generator=generator)))
            modes = {"processed_logprobs": processed, "raw_logprobs": logits.log_softmax(0), "raw_logits": logits}
            log_probs.append(float(modes[self.logprobs_mode][ids[-1]]))

        self.samples.setdefault(body["model"], {})[tuple(prompt), tuple(ids)] = log_probs
        choice = {
            "token_ids": ids if body.get("return_token_ids") else None,
            "logprobs": None if body.get("logprobs") is None else {"token_logprobs": log_probs},
            "finish_reason": "stop" if ids[-1] in stop_ids else "length",
        }
        return 200, {"model": body["model"], "choices": [choice]}


def process(logits, seen_ids, settings):
    """Apply a request's settings to the logits of one token."""
    if allowed := settings.get("allowed_token_ids"):
        logits[~torch.isin(torch.arange(len(logits)), torch.tensor(allowed))] = -torch.inf
    seen, penalty = logits[seen_ids], settings["repetition_penalty"]
    logits[seen_ids] = torch.where(seen > 0, seen / penalty, seen * penalty)

    probabilities, order = (logits / settings["temperature"]).softmax(0).sort(descending=True)
    is_cut = probabilities < settings["min_p"] * probabilities[0]
    is_cut[settings["top_k"] or len(logits) :] = True
    if settings["top_p"] < 1:
        is_cut |= probabilities.cumsum(0) - probabilities >= settings["top_p"]
    return (logits / settings["temperature"]).index_fill(0, order[is_cut], -torch.inf)


@contextmanager
def serving(base, **options):
    """Run a `FakeVllm` in a thread, and yield it with its `url` set."""
    vllm = FakeVllm(base, **options)
    engine_lock, has_ended = threading.Lock(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            with engine_lock:
                reply = vllm.answer(self.path.removeprefix("/v1/"), body, self.headers.get("Authorization"))
            if reply == vllm.HANG:
                has_ended.wait()
            elif reply != vllm.DROP:
                with suppress(OSError):  # the client may have given up
                    self.send_response(reply[0])
                    self.end_headers()
                    self.wfile.write(json.dumps(reply[1]).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        vllm.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield vllm
        finally:
            has_ended.set()
            server.shutdown()
