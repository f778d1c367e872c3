import json
import time

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    """Runs each request `n` times, and answers with the batches that it was in, as JSON."""

    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.decoupled = pb_utils.using_decoupled_model_transaction_policy(config)
        self.seconds = float(config["parameters"]["ms"]["string_value"]) / 1000
        self.batches = {}

    def execute(self, requests):
        began = time.monotonic()
        members = [
            [each.request_id() * bool(each.correlation_id()), each.flags()] for each in requests
        ]
        time.sleep(self.seconds)
        batch = {"members": members, "began": began, "ended": time.monotonic()}
        responses = [self.step(request, batch) for request in requests]
        return None if self.decoupled else responses

    def step(self, request, batch):
        batches = self.batches.setdefault(request.correlation_id(), [])
        batches.append(batch)
        text = np.array([[json.dumps(batches)]], object)
        response = pb_utils.InferenceResponse([pb_utils.Tensor("batches", text)])
        length = pb_utils.get_input_tensor_by_name(request, "n").as_numpy().item()
        done = not request.correlation_id() or len(batches) >= length
        if done:
            del self.batches[request.correlation_id()]
        else:
            request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
        if self.decoupled:
            final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            request.get_response_sender().send(response, final if done else 0)
        return response if done else None
