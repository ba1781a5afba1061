"""Keeps what a stream has delivered, so that another coordinator can go on from there."""

from __future__ import annotations

from kvrelay_proto.v1 import inference_pb2


class Transcript:
    """The client's side of `Resume` in inference.proto."""

    def __init__(self, request: inference_pb2.GenerateRequest) -> None:
        self.is_complete = False
        self._request = request
        self._resume = inference_pb2.Resume()
        self._answers: dict[int, inference_pb2.ReceivedAnswer] = {}

    def add(self, reply: inference_pb2.GenerateReply) -> None:
        if not self._answers:
            self._resume.CopyFrom(reply.resume)
        answer = self._answers.get(reply.index)
        if answer is None:
            answer = self._answers[reply.index] = self._resume.answers.add(index=reply.index)
        answer.token_ids.extend(reply.token_ids)
        if reply.finish_reason:
            answer.finished = True
            self.is_complete = reply.HasField("usage")

    def request_for_the_rest(self) -> inference_pb2.GenerateRequest:
        if not self._answers:
            return self._request
        request = inference_pb2.GenerateRequest(resume=self._resume)
        request.MergeFrom(self._request)
        return request
