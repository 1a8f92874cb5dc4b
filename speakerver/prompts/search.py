"""Viterbi search and the forward-backward algorithm for left-to-right word HMMs.

A word state takes one or more consecutive frames, and a pause takes zero or more. Path scores are indexed by the
boundary between two frames. With cumulative sums of the emission scores, passing through a state is one `accumulate`
over time, so Python loops over states and never over frames.
"""

import numpy as np

from speakerver.arrays import BoolArray, FloatArray, IntArray
from speakerver.models.digit_config import DigitConfig

_LOG_ZERO = -1e30

# Viterbi scores are fixed-point, since NumPy's running maximum is three times faster on 64-bit integers.
_FIXED_POINT_SCALE = 1 << 20
_FIXED_POINT_LOG_ZERO = -(1 << 50)


def _accumulate_scores(scores: np.ndarray) -> np.ndarray:
    """Return the sum of `scores` before each frame boundary. Time is the last axis."""
    return np.cumulative_sum(scores, axis=-1, include_initial=True)


def _traverse_pause(entry_scores: IntArray, cumulative_scores: IntArray) -> IntArray:
    return cumulative_scores + np.maximum.accumulate(entry_scores - cumulative_scores)


class _WordTrellis:
    """Precomputed Viterbi steps of all words, from emission `scores` of shape (states, words, frames).

    The words' rows are processed as one flat array, on which NumPy is several times faster. Three columns of
    log-zero padding before each row stop a path from continuing from the previous row.
    """

    def __init__(self, scores: IntArray, config: DigitConfig) -> None:
        self._skip_cost = round(config.skip_cost * _FIXED_POINT_SCALE)
        self._self_loop_cost = round(config.self_loop_cost * _FIXED_POINT_SCALE)
        totals = _accumulate_scores(scores - self._self_loop_cost)
        self._entry_offsets = -totals[0]
        self._steps = np.full((*totals.shape[:2], totals.shape[2] + 3), _FIXED_POINT_LOG_ZERO)
        self._steps[..., 3:] = totals + 3 * self._self_loop_cost
        self._steps[:-1, :, 3:] -= totals[1:]

    def traverse_words(self, word_indices: IntArray, entry_scores: IntArray, start: int) -> IntArray:
        """Return the best exit scores of the words, given `entry_scores`. Both have the shape (words, boundaries).

        No path may enter before the boundary `start`.
        """
        steps = self._steps[:, word_indices, start:]
        steps[..., :3] = _FIXED_POINT_LOG_ZERO
        scores = np.full(steps.shape[1:], _FIXED_POINT_LOG_ZERO)
        scores[:, 3:] = entry_scores[:, start:] + self._entry_offsets[word_indices, start:]
        flat_scores, running_maxima = scores.ravel(), np.empty_like(scores)
        best_scores = running_maxima.ravel()[:-3]
        lag_2_scores, lag_1_scores, current_scores = flat_scores[1:-2], flat_scores[2:-1], flat_scores[3:]
        for step in steps.reshape(len(steps), -1)[:, 3:]:
            # The state lasts three or more frames, two frames, or one frame.
            np.maximum.accumulate(scores, axis=1, out=running_maxima)
            np.maximum(best_scores, lag_2_scores - self._self_loop_cost, out=best_scores)
            np.maximum(best_scores, lag_1_scores - (2 * self._self_loop_cost + self._skip_cost), out=best_scores)
            np.add(best_scores, step, out=current_scores)
        return np.hstack([np.full((len(word_indices), start), _FIXED_POINT_LOG_ZERO), scores[:, 3:]])


def _compute_forward_scores(scores: FloatArray, is_pause: BoolArray) -> FloatArray:
    """Return the log-probability of entering each state at each boundary, shape (states + 1, frames + 1)."""
    totals = _accumulate_scores(scores)
    forward = np.full((len(scores) + 1, totals.shape[1]), _LOG_ZERO)
    forward[0, 0] = 0
    for state, is_optional in enumerate(is_pause):
        entry_scores = np.logaddexp.accumulate(forward[state] - totals[state])
        forward[state + 1, 0 if is_optional else 1 :] = entry_scores if is_optional else entry_scores[:-1]
        forward[state + 1] += totals[state]
    return forward


def compute_occupancy(scores: FloatArray, is_pause: BoolArray) -> FloatArray:
    """Return the posterior probability of each state of a linear HMM at each frame, by forward-backward.

    `scores` and the result have the shape (states, frames). There must be a frame for each state that is not a pause.
    """
    scores = scores.astype(np.float64)
    forward = _compute_forward_scores(scores, is_pause)
    backward = _compute_forward_scores(scores[::-1, ::-1], is_pause[::-1])[::-1, ::-1]
    entry_probabilities = np.exp(forward + backward - forward[-1, -1]).cumsum(axis=1)[:, :-1]
    return np.maximum(entry_probabilities[:-1] - entry_probabilities[1:], 0).astype(np.float32)


def score_hypotheses(
    word_scores: FloatArray, pause_scores: FloatArray, prompt: IntArray, config: DigitConfig
) -> tuple[float, float, float]:
    """Return the Viterbi scores of `prompt`, of its best competitor, and of its best proper prefix.

    A competitor is any other string that is at most one word longer. `word_scores` has the shape
    (states, words, frames), and `pause_scores` the shape (frames,).
    """
    trellis = _WordTrellis((word_scores * _FIXED_POINT_SCALE).astype(np.int64), config)
    pause_totals = _accumulate_scores((pause_scores * _FIXED_POINT_SCALE).astype(np.int64))
    length_bonus = round(config.length_mismatch_bonus * _FIXED_POINT_SCALE)
    state_count, word_count, frame_count = word_scores.shape
    # The last row follows the prompt. The other rows hold paths that have diverged from it, by their latest word.
    entry_scores = np.full((word_count + 1, len(pause_totals)), _FIXED_POINT_LOG_ZERO)
    on_prompt, off_prompt = pause_totals, entry_scores[0].copy()
    competitor_score = prefix_score = _FIXED_POINT_LOG_ZERO
    for position, word in enumerate([*prompt, None]):
        entry_scores[:word_count] = np.maximum(on_prompt, off_prompt)
        if word is None:
            prompt_score = int(on_prompt[-1])
        else:
            prefix_score = max(prefix_score, int(on_prompt[-1]))
            entry_scores[word], entry_scores[word_count] = off_prompt, on_prompt
        word_indices = np.append(np.arange(word_count), word or 0)
        exit_scores = trellis.traverse_words(word_indices, entry_scores, min(position * state_count, frame_count))
        on_prompt = _traverse_pause(exit_scores[word_count], pause_totals)
        off_prompt = _traverse_pause(exit_scores[:word_count].max(axis=0), pause_totals)
        bonus = 0 if position + 1 == len(prompt) else length_bonus
        competitor_score = max(competitor_score, int(off_prompt[-1]) + bonus)
    competitor_score = max(competitor_score, prefix_score + length_bonus)
    return prompt_score / _FIXED_POINT_SCALE, competitor_score / _FIXED_POINT_SCALE, prefix_score / _FIXED_POINT_SCALE
