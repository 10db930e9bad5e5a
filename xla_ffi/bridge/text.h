// Text from a library may hold any bytes, and Python refuses what is not UTF-8.
#pragma once

#include <string>
#include <string_view>

namespace jo::bridge {

// Replaces each byte that is no part of a well-formed sequence with '?'.
inline std::string as_utf8(std::string_view bytes) {
  std::string text;
  for (size_t i = 0; i < bytes.size();) {
    const unsigned lead = static_cast<unsigned char>(bytes[i]);
    const size_t length = lead < 0x80 ? 1 : lead < 0xC2 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    bool valid = length > 0 && lead <= 0xF4 && i + length <= bytes.size();
    for (size_t k = 1; valid && k < length; ++k) {
      // The second byte's range rules out overlong forms, surrogates and code points too large.
      const unsigned least = k > 1 ? 0x80 : lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
      const unsigned most = k > 1 ? 0xBF : lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
      const unsigned byte = static_cast<unsigned char>(bytes[i + k]);
      valid = byte >= least && byte <= most;
    }
    text += valid ? bytes.substr(i, length) : "?";
    i += valid ? length : 1;
  }
  return text;
}

}  // namespace jo::bridge
