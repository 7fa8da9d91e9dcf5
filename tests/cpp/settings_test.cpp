#include <gmock/gmock.h>
#include <seqfuse/core.h>

namespace {

using testing::HasSubstr;

TEST(Settings, KeepTheValueThatWasSet) {
  const char* value = nullptr;
  for (const char* choice : {"1", "0"}) {
    ASSERT_EQ(sf_set_setting("trace", choice), SF_OK);
    ASSERT_EQ(sf_get_setting("trace", &value), SF_OK);
    EXPECT_STREQ(value, choice);
  }
}

TEST(Settings, RefuseUnknownNamesAndValues) {
  EXPECT_EQ(sf_set_setting("colour", "1"), SF_INVALID_ARGUMENT);
  EXPECT_THAT(sf_last_error(), HasSubstr("name: got \"colour\", expected one of cpu_isa"));
  EXPECT_EQ(sf_set_setting("cpu_isa", "mmx"), SF_INVALID_ARGUMENT);
  EXPECT_THAT(sf_last_error(), HasSubstr("cpu_isa: got \"mmx\", expected one of auto"));
}

}  // namespace
